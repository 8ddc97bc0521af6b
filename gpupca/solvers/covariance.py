"""The eigendecomposition of the scatter matrix A.T @ A: the covariance matrix by rows, the Gram matrix by columns.

One pass of n_vectors * dim**2 flops, and dim**2 numbers of memory. Squaring A squares its condition number, so the
error of a small singular value grows with the square of the largest (Golub and Van Loan, "Matrix Computations", 8.6).
"""

from dataclasses import replace
from functools import partial

import numpy as np

from gpupca._types import F32, F64, Array, HostArray
from gpupca.backends.protocol import FLOAT32, FLOAT64, Backend, Precision
from gpupca.error_model.summation import RoundingError
from gpupca.errors import PrecisionError
from gpupca.model.conventions import FLOOR, are_orthonormal, power_norms
from gpupca.options import Problem
from gpupca.preprocess.moments import Moments
from gpupca.preprocess.operator import CenteredOperator
from gpupca.solvers import costs, lanczos, qr
from gpupca.solvers.base import Spectrum

_ITERATION_MARGIN = 100  # An iterative eigensolver takes only one part in this many of the tolerance.


def solve(A: CenteredOperator, problem: Problem, precision: Precision) -> tuple[Spectrum, Moments]:
    matrix, moments, rounding = A.scatter(precision)
    wants_all = problem.variance_ratio is None and problem.n_pairs + 1 >= A.dim
    if precision != FLOAT64 or not wants_all:
        return eigendecompose(A.backend, matrix, rounding, problem), moments
    complete = eigendecompose(A.backend, matrix, rounding, replace(problem, n_pairs=A.dim))
    del matrix  # The next pass needs its room.
    return qr.refine_small_pairs(A, moments, complete, problem).truncated(problem.n_pairs), moments


def eigendecompose(backend: Backend, matrix: Array, rounding: RoundingError, problem: Problem) -> Spectrum:
    """The singular pairs of A, and their errors, from its (dim, dim) scatter matrix."""
    xp = backend.xp
    dim = len(matrix)
    total = float(matrix.trace())
    if not total < np.inf:
        raise PrecisionError("the products overflow")

    # Left in, a constant column would come back as rounding noise rather than 0.
    negligible = (FLOOR / 10) ** 2 * max(total, 0) / dim**2
    varying = xp.flatnonzero(xp.maximum(rounding.norms**2, matrix.diagonal()) > negligible)
    if not len(varying):
        return Spectrum(np.zeros(0), xp.zeros((dim, 0)), np.zeros(0), np.zeros(3))
    if len(varying) < dim:
        matrix = matrix[varying[:, None], varying]
        rounding = rounding.restricted(varying)

    known, vectors = _eigenpairs(backend, matrix, total, replace(problem, n_pairs=min(problem.n_pairs, len(varying))))
    eigenvalues = known[: vectors.shape[1]]
    if not are_orthonormal(vectors):
        raise PrecisionError("the eigensolver returned vectors that are not orthonormal")
    values = xp.maximum(eigenvalues, 0) ** 0.5

    errors, noise_floor = rounding.of_pairs(backend, matrix, values, vectors)
    unit = total or 1.0
    residuals = unit * xp.linalg.norm((backend.matmul(matrix, vectors) - vectors * eigenvalues) / unit, axis=0)
    errors += residuals / xp.maximum(xp.maximum(values, noise_floor), residuals**0.5)

    tail = None
    if len(known) == len(matrix):
        signed = backend.to_host(known[len(values) :])
        tail = np.sort(abs(signed))[::-1]
        tail_norms = np.minimum(power_norms(tail), abs(signed.sum()))  # Rounding errors cancel in the signed sum.
    else:
        tail_norms = _tail_norms(backend, matrix, total, eigenvalues, vectors)

    if len(varying) < dim:
        embedded = xp.zeros((dim, len(values)))
        embedded[varying] = vectors
        vectors = embedded
    return Spectrum(backend.to_host(values), vectors, backend.to_host(errors), tail_norms, tail)


def _eigenpairs(backend: Backend, matrix: Array, total: float, problem: Problem) -> tuple[Array, Array]:
    """The wanted vectors, and their eigenvalues followed by any others that came free."""
    dim = len(matrix)
    tighter = replace(problem, tol=problem.tol / _ITERATION_MARGIN)
    if problem.variance_ratio is None and (options := costs.lanczos_for_matrix(dim, tighter, backend.speeds)):
        operator = lanczos.Operator(partial(backend.matmul, matrix), dim, total, total**0.5, F64)
        try:
            found = lanczos.leading(backend, operator, tighter, options)
            return backend.asarray(found.values**2), found.vectors
        except PrecisionError:
            pass  # The spectrum is flat, so the direct solver is cheaper.
    # Any finite target brings every eigenvalue, which the limit for Q needs, for less than `_tail_norms` would cost.
    # Twice the trace is never reached, so with a count no vector is left out.
    target = total * (problem.variance_ratio or 2) if total else np.inf
    eigenvalues, vectors = backend.eigh(matrix, problem.n_pairs, target)
    k = problem.n_wanted(backend.to_host(eigenvalues), total)
    return eigenvalues, backend.xp.ascontiguousarray(vectors[:, :k])


def _tail_norms(backend: Backend, matrix: Array, total: float, eigenvalues: Array, vectors: Array) -> HostArray:
    """Norms of the eigenvalues left out, from the traces of the deflated matrix's powers."""
    first = abs(total - float(eigenvalues.sum()))  # If it is all rounding, it must show as that, not as 0.
    if not first > 0:
        return np.zeros(3)
    deflated = backend.matmul(vectors * -eigenvalues, vectors.T)
    deflated += matrix
    deflated /= first
    deflated = deflated.astype(F32)
    second = min(float(backend.squares(deflated).sum()), 1)
    third = float((backend.syrk(deflated, FLOAT32) * deflated).sum())
    third = min(max(third, second**2), second**1.5)  # the range that a positive matrix of trace 1 allows
    return first * np.array([1, second ** (1 / 2), third ** (1 / 3)])
