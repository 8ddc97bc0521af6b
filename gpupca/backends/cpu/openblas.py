"""Calls of OpenBLAS and its LAPACK that are faster than NumPy's own."""

from typing import Any

import numpy as np

from gpupca._types import Array
from gpupca.backends.cpu.threads import threads_for

# Below these sizes NumPy's call costs less than SciPy takes to load.
_SMALL_ORDER = 400
_SMALL_QR = 2**16
UNPACKED = 10**6  # multiplications up to which OpenBLAS takes its small-matrix kernels


def product_by_runs(a: Array, b: Array) -> Array:
    """`a @ b` as a stack of products small enough to go unpacked."""
    rows, inner = a.shape
    run = UNPACKED // b.size // 6 * 6
    out = np.empty((rows, b.shape[1]), a.dtype)
    whole = rows - rows % run
    np.matmul(a[:whole].reshape(-1, run, inner), b, out=out[:whole].reshape(-1, run, b.shape[1]))
    np.matmul(a[whole:], b, out=out[whole:])
    return out


def syrk_by_strips(block: Array) -> Array:
    """The lower triangle from stacks of products small enough to go unpacked: up to twice as fast as SYRK."""
    rows, order = block.shape
    width = min(32, -(-order // 2))
    run = min(1 << (UNPACKED // (width * order)).bit_length() - 1, 512, 2**17 // (order * block.itemsize))
    runs = block[: rows - rows % run].reshape(-1, run, order)
    rest = block[rows - rows % run :]
    lower = np.zeros((order, order), block.dtype)
    for start in range(0, order, width):
        stop = start + width + (start == 0)  # One more column keeps NumPy from calling SYRK.
        lower[start : start + width, :stop] = (runs[..., start : start + width].mT @ runs[..., :stop]).sum(axis=0)
    product = np.where(np.tri(order, dtype=bool), lower, lower.T)
    return product + rest.T @ rest if len(rest) else product


def eigh(matrix: Array, count: int, enough: float) -> tuple[Array, Array]:
    """Given a finite `enough`, it returns every eigenvalue."""
    order = len(matrix)
    returned = order if enough < np.inf else count
    if order < _SMALL_ORDER or (2 * count > order and enough > matrix.trace()):
        with threads_for(10 * order**3):
            values, vectors = np.linalg.eigh(matrix)
        return values[::-1][:returned], vectors[:, : -count - 1 : -1]
    # Reduce to tridiagonal form once, then pay only for the vectors that are wanted.
    from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal, lapack

    with threads_for(4 * order**3):
        reflectors, diagonal, off, tau = _checked(lapack.dsytrd(matrix.T, lower=1, lwork=64 * order))
        if 8 * count > order:
            values, vectors = eigh_tridiagonal(diagonal, off)
        else:
            leading = (order - count, order - 1)
            values, vectors = eigh_tridiagonal(diagonal, off, select="i", select_range=leading, lapack_driver="stemr")
            if returned > count:
                values = eigvalsh_tridiagonal(diagonal, off, lapack_driver="sterf")
        count = min(count, 1 + int(np.count_nonzero(np.cumsum(values[::-1]) < enough)))
        vectors = vectors[:, : -count - 1 : -1]
        rest, _ = _checked(lapack.dormqr("L", "N", reflectors[1:, :-1], tau, vectors[1:], 64 * (count + 65)))
    return values[::-1][:returned], np.vstack([vectors[:1], rest])


def qr_r(matrix: Array) -> Array:
    if matrix.size < _SMALL_QR:
        return np.linalg.qr(matrix, mode="r")
    from scipy.linalg import lapack

    # The recursive QR works by matrix products, several times faster than NumPy's on a tall block.
    rank = min(matrix.shape)
    with threads_for(8 * matrix.size * rank):
        factored, _ = _checked(lapack.dgeqrt(min(rank, 64), matrix))
    return np.triu(factored[:rank])


def _checked(results: tuple[Any, ...]) -> tuple[Any, ...]:
    if results[-1]:
        raise np.linalg.LinAlgError(f"LAPACK reported error {results[-1]}")
    return results[:-1]
