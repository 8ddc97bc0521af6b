"""A few leading pairs by block Lanczos on A.T @ A, for data that is sparse or large both ways.

Each step is one pass, which takes (dim, block) vectors to A.T @ (A @ vectors). The iteration is in `lanczos.py`.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from gpupca._types import Array, DType
from gpupca.backends.protocol import FLOAT64, Precision
from gpupca.model.conventions import FLOOR, null_level
from gpupca.options import Problem
from gpupca.preprocess.moments import Moments
from gpupca.preprocess.operator import CenteredOperator
from gpupca.solvers import lanczos
from gpupca.solvers.base import Spectrum
from gpupca.solvers.costs import LanczosOptions

_TINY = 2**18  # values in a matrix whose passes cost so little that every digit comes free


def solve(
    A: CenteredOperator, problem: Problem, precision: Precision, options: LanczosOptions
) -> tuple[Spectrum, Moments]:
    if A.n_vectors * A.dim < _TINY:
        problem = replace(problem, tol=0.0)
    moments = A.moments(precision.dtype)
    return lanczos.leading(A.backend, _operator(A, moments, precision), problem, options), moments


def solve_by_deflation(
    A: CenteredOperator, problem: Problem, precision: Precision, options: LanczosOptions
) -> tuple[Spectrum, Moments]:
    """For a spectrum too steep to find at once, or a rank below k: find the largest pairs, lock them, and repeat.

    The rounding in A.T @ (A @ v) is in proportion to A @ v. So once the large pairs are known to the last digit
    and kept out of the basis, the small ones are found as accurately as QR would find them.
    """
    xp = A.backend.xp
    moments = A.moments(precision.dtype)
    operator = _operator(A, moments, precision)
    values = np.zeros(0)
    errors = np.zeros(0)
    locked = xp.zeros((0, A.dim))
    while len(values) < problem.n_wanted(values**2, operator.trace):
        largest = values.max(initial=0.0)
        null = max(FLOOR * largest, _typical_null_level(moments))
        remaining = operator.trace - (values**2).sum()
        ratio = problem.variance_ratio and 1 - (1 - problem.variance_ratio) * operator.trace / remaining
        found = lanczos.leading(
            A.backend,
            operator._replace(trace=remaining),
            replace(problem, n_pairs=problem.n_pairs - len(values), variance_ratio=ratio),
            options._replace(capacity=options.capacity - len(values)),
            lanczos.Deflation(locked, largest, null),
        )
        values = np.append(values, found.values)
        errors = np.append(errors, found.errors)
        locked = xp.concatenate([locked, found.vectors.T])
        if found.values[0] <= null:
            break
    return Spectrum(values, locked.T, errors, found.tail_norms), moments


def _operator(A: CenteredOperator, moments: Moments, precision: Precision) -> lanczos.Operator:
    normal = A.normal_operator(moments)

    def apply(dtype: DType, vectors: Array) -> Array:
        return normal.apply(vectors, dtype)

    # A sparse product adds all its terms in one float32 sum, where values that repeat round the same way.
    is_measured = precision != FLOAT64 and A.reader.source.nonzeros is not None
    reference = partial(apply, FLOAT64.dtype) if is_measured else None
    trace = moments.sum_squares.sum()
    return lanczos.Operator(partial(apply, precision.dtype), A.dim, trace, normal.norm, precision.dtype, reference)


def _typical_null_level(moments: Moments) -> float:
    """That of an average direction, as a singular value, and halved to be on the safe side."""
    rms = np.sqrt(np.mean(moments.rms**2))
    level = null_level(np, np.zeros(1), rms, moments.preprocessing.storage_dtype, moments.n_samples, len(moments.sums))
    return float(level[0] * moments.dof**0.5 / 2)
