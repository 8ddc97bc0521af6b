"""Leading pairs of a covariance or Gram matrix, checked, with their errors."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpupca.backends.base import FLOAT32, Array, Backend
from gpupca.errors import PrecisionError
from gpupca.model.rules import FLOOR
from gpupca.solvers import lanczos
from gpupca.solvers.rounding import Noise, pair_errors
from gpupca.solvers.spectrum import Spectrum, Wanted, power_norms
from gpupca.sources.dtypes import F32, F64


def leading(backend: Backend, matrix: Array, noise: Noise, wanted: Wanted) -> Spectrum:
    xp = backend.xp
    total = float(matrix.trace())
    if not total < np.inf:
        raise PrecisionError("the products overflow")
    order = len(matrix)
    live = xp.flatnonzero(xp.maximum(noise.norms**2, matrix.diagonal()) > (FLOOR / 10) ** 2 * max(total, 0) / order**2)
    if not len(live):
        return Spectrum(np.zeros(0), xp.zeros((order, 0)), np.zeros(0), np.zeros(3))
    if len(live) < order:  # Left in, a constant column would come back as rounding noise rather than 0.
        matrix, noise = matrix[live[:, None], live], noise.of(live)

    known, vectors = _pairs(backend, matrix, total, replace(wanted, count=min(wanted.count, len(live))))
    eigenvalues = known[: vectors.shape[1]]
    check_orthonormal(backend, vectors)
    values = xp.maximum(eigenvalues, 0) ** 0.5
    errors, blur = pair_errors(backend, matrix, noise, values, vectors)
    unit = total or 1.0
    residuals = unit * xp.linalg.norm((backend.matmul(matrix, vectors) - vectors * eigenvalues) / unit, axis=0)
    errors += residuals / xp.maximum(xp.maximum(values, blur), residuals**0.5)
    if len(known) == len(matrix):
        signed = backend.to_host(known[len(values) :])
        tail = np.sort(abs(signed))[::-1]
        rest = np.minimum(power_norms(tail), abs(signed.sum()))  # Rounding errors cancel in the signed sum.
    else:
        tail = None
        rest = _rest(backend, matrix, total, eigenvalues, vectors)

    if len(live) < order:
        vectors, found = xp.zeros((order, len(values))), vectors
        vectors[live] = found
    return Spectrum(backend.to_host(values), vectors, backend.to_host(errors), rest, tail)


def check_orthonormal(backend: Backend, vectors: Array) -> None:
    """A GPU's solver can fail without a word, leaving zeros or NaN."""
    if vectors.size and not float(abs(vectors.sum(axis=1) @ vectors - 1).max()) < 1e-9:
        raise PrecisionError("the eigensolver returned vectors that are not orthonormal")


def _pairs(backend: Backend, matrix: Array, total: float, wanted: Wanted) -> tuple[Array, Array]:
    """The wanted vectors, and their eigenvalues followed by any others that came free."""
    order, speeds = len(matrix), backend.speeds
    block = lanczos.block_size(wanted.count, order)
    step = 1e-3 + order**2 * max(2 * block / speeds.float64, 2 / speeds.memory) * 2
    affordable = int(0.3 * order**3 / speeds.eigh / step)
    if wanted.share is None and affordable > 1.5 * lanczos.expected_steps(wanted.count, block, wanted.tol / 100):
        operator = lanczos.Operator(partial(backend.matmul, matrix), order, total, total**0.5, F64)
        limits = lanczos.Limits(block, order, affordable, direct_waits=True)
        try:
            found = lanczos.leading(backend, operator, replace(wanted, tol=wanted.tol / 100), limits)
            return backend.asarray(found.values**2), found.vectors
        except PrecisionError:
            pass  # A flat spectrum: the direct solver is cheaper.
    # A finite target brings every eigenvalue, which the limit for Q needs, for less than `_rest` would cost.
    eigenvalues, vectors = backend.eigh(matrix, wanted.count, total * (wanted.share or 2) if total else np.inf)
    count = wanted.among(backend.to_host(eigenvalues), total)
    return eigenvalues, backend.xp.ascontiguousarray(vectors[:, :count])


def _rest(backend: Backend, matrix: Array, total: float, eigenvalues: Array, vectors: Array) -> Array:
    """Norms of the eigenvalues left out, from traces of the deflated matrix's powers."""
    first = abs(total - float(eigenvalues.sum()))  # If it is all rounding, it must show as that, not as 0.
    if not first > 0:
        return np.zeros(3)
    deflated = backend.matmul(vectors * -eigenvalues, vectors.T)
    deflated += matrix
    deflated /= first
    deflated = deflated.astype(F32)
    second = float(backend.squares(deflated).sum())
    third = float((backend.cross(deflated, FLOAT32) * deflated).sum())
    return first * np.array([1, min(second, 1) ** (1 / 2), min(max(third, second**2), second**1.5, 1) ** (1 / 3)])
