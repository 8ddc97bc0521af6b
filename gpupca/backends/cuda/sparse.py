"""Sparse matrices on the card."""

from typing import Any

import cupyx.scipy.sparse
import numpy as np

from gpupca.backends.base import Array


def on_card(array: Array) -> bool:
    return bool(cupyx.scipy.sparse.issparse(array))


def tidy(matrix: Array) -> Array:
    """CSR or CSC, sorted and free of duplicates. CuPy's products would tidy the caller's in place."""
    if matrix.format not in ("csr", "csc"):
        matrix = matrix.tocsr(copy=True)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def parts(matrix: Array) -> list[tuple[Array, np.dtype[Any]]]:
    """The three arrays of a tidy matrix, each with the dtype that cuSPARSE needs it in."""
    if max(matrix.nnz, *matrix.shape) >= 2**31:
        raise MemoryError(f"A sparse block of shape {matrix.shape} is too large for 32-bit indices.")
    values = np.dtype(np.float32 if np.can_cast(matrix.dtype, np.float32) else np.float64)
    index = np.dtype(np.int32)
    return [
        (matrix.data[: matrix.nnz], values),
        (matrix.indices[: matrix.nnz], index),
        (matrix.indptr, index),
    ]


def assemble(arrays: list[Array], layout: str, shape: tuple[int, int]) -> Array:
    """The matrix whose `parts` are these arrays on the card."""
    build = cupyx.scipy.sparse.csr_matrix if layout == "csr" else cupyx.scipy.sparse.csc_matrix
    # Given the arrays, CuPy's constructor would wait for the card to check them, and again for their order.
    matrix = build(shape, dtype=arrays[0].dtype)
    matrix.data, matrix.indices, matrix.indptr = arrays
    matrix.has_canonical_format = True
    return matrix
