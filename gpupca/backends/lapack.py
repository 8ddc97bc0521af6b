"""The CPU's factorisations, where LAPACK has a faster way than NumPy's call."""

from typing import Any

import numpy as np

from gpupca.backends.base import Array

# Below these sizes NumPy's call costs less than the switch to SciPy, which loads slowly and has its own threads.
_SMALL_ORDER = 400
_SMALL_QR = 2**16


def eigh(matrix: Array, count: int, enough: float) -> tuple[Array, Array]:
    order = len(matrix)
    if order < _SMALL_ORDER or (3 * count > order and enough == np.inf):
        values, vectors = np.linalg.eigh(matrix)
        return values[: -count - 1 : -1], vectors[:, : -count - 1 : -1]
    return _leading_pairs(matrix, count, enough)


def _leading_pairs(matrix: Array, count: int, enough: float) -> tuple[Array, Array]:
    """Reduce to tridiagonal form once, then pay only for the vectors that are wanted."""
    from scipy.linalg import eigh_tridiagonal, lapack

    order = len(matrix)
    reflectors, diagonal, off, tau = _checked(lapack.dsytrd(matrix.T, lower=1, lwork=64 * order))
    values, vectors = eigh_tridiagonal(diagonal, off) if enough < np.inf else (None, None)
    if values is None:
        values, vectors = eigh_tridiagonal(
            diagonal, off, select="i", select_range=(order - count, order - 1), lapack_driver="stemr"
        )
    count = min(count, 1 + int(np.count_nonzero(np.cumsum(values[::-1]) < enough)))
    values, vectors = values[: -count - 1 : -1], vectors[:, : -count - 1 : -1]
    rest, _ = _checked(lapack.dormqr("L", "N", reflectors[1:, :-1], tau, vectors[1:], 64 * (count + 65)))
    return values, np.vstack([vectors[:1], rest])


def triangle(matrix: Array) -> Array:
    if matrix.size < _SMALL_QR:
        return np.linalg.qr(matrix, mode="r")
    from scipy.linalg import lapack

    # The recursive QR works by matrix products, several times faster than NumPy's on a tall block.
    rank = min(matrix.shape)
    factored, _ = _checked(lapack.dgeqrt(min(rank, 64), matrix))
    return np.triu(factored[:rank])


def _checked(results: tuple[Any, ...]) -> tuple[Any, ...]:
    if results[-1]:
        raise np.linalg.LinAlgError(f"LAPACK reported error {results[-1]}")
    return results[:-1]
