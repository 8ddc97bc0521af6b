"""The SVD of A's triangular factor R, which TSQR finds one block at a time.

Nothing is squared, so small singular values keep their accuracy. One pass of about 2 * n_vectors * dim**2 flops, always
in float64. See Demmel, Grigori, Hoemmen and Langou, "Communication-optimal parallel and sequential QR and LU
factorizations" (2012).
"""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from gpupca._types import Array
from gpupca.backends import devices
from gpupca.backends.protocol import Backend, Precision
from gpupca.errors import PrecisionError
from gpupca.model.conventions import FLOOR, allowed_error, are_orthonormal
from gpupca.options import Problem
from gpupca.preprocess.moments import Moments
from gpupca.preprocess.operator import CenteredOperator
from gpupca.solvers.base import Spectrum
from gpupca.sources import tensors

_BACKWARD_ERROR = 2.0**-50  # of QR and SVD together, over the Frobenius norm
_TOTAL_TOLERANCE = 1e-9
_LARGE = 2e-3  # of the largest value: what such pairs leak into the small ones is below the promise's floor


def solve(A: CenteredOperator, problem: Problem, precision: Precision) -> tuple[Spectrum, Moments]:
    r_factor, moments = A.r_factor(tsqr, merge)
    return singular_pairs(A.backend, r_factor, problem), moments


def tsqr(backend: Backend, blocks: Iterator[Array]) -> Array:
    return reduce(partial(_stacked_r, backend), blocks, backend.qr_r(next(blocks)))


def merge(upper: Array, lower: Array) -> Array:
    """On the device that holds the two, which on a cluster is not the solver's."""
    return _stacked_r(devices.backend_of(tensors.device_id(upper)), upper, lower)


def _stacked_r(backend: Backend, upper: Array, lower: Array) -> Array:
    return backend.qr_r(backend.xp.concatenate([upper, lower]))


def singular_pairs(backend: Backend, r_factor: Array, problem: Problem) -> Spectrum:
    total = float((r_factor * r_factor).sum())
    values, vectors = backend.svd(r_factor)
    values = backend.to_host(values)
    if not abs((values**2).sum() - total) <= _TOTAL_TOLERANCE * total or not are_orthonormal(vectors):
        raise PrecisionError("the SVD returned a wrong result")
    errors = np.full(len(values), _BACKWARD_ERROR * total**0.5)
    return Spectrum(values, vectors, errors, np.zeros(3)).truncated(problem.n_wanted(values**2, total))


def refine_small_pairs(A: CenteredOperator, moments: Moments, spectrum: Spectrum, problem: Problem) -> Spectrum:
    """Find the few smallest pairs of a complete spectrum again, from the SVD of A times their vectors (Rayleigh-Ritz).

    Columns that add up to a constant, as proportions and one-hot codes do, leave a null direction that a scatter matrix
    can place only to 1e-8 of the largest singular value. QR of the whole would settle it at several times the cost.
    """
    backend = A.backend
    values = spectrum.values
    doubtful = (spectrum.errors > allowed_error(values, problem.tol))[: problem.n_pairs]
    if not doubtful.any():
        return spectrum
    n_large = min(int(doubtful.argmax()), int(np.count_nonzero(values > _LARGE * values[0])))
    if not n_large or 2 * n_large < len(values):
        return spectrum
    small_vectors = backend.xp.ascontiguousarray(spectrum.vectors[:, n_large:])
    small, rotation = backend.svd(A.fold_product(small_vectors, moments, tsqr, merge))
    small = backend.to_host(small)
    if len(small) < len(values) - n_large:
        return spectrum

    # The large pairs' errors are how far the small vectors lean on them. That can only raise a small value.
    leak = float(np.linalg.norm(spectrum.errors[:n_large]))
    small_errors = np.minimum(leak**2 / (small + 1e-300), leak) + small * leak / values[n_large - 1]
    small_errors[small <= FLOOR * values[0]] = 0
    vectors = backend.xp.concatenate([spectrum.vectors[:, :n_large], backend.matmul(small_vectors, rotation)], axis=1)
    errors = np.append(spectrum.errors[:n_large], small_errors)
    return Spectrum(np.append(values[:n_large], small), vectors, errors, spectrum.tail_norms)
