"""Sparse matrices on the card."""

import cupy
import cupyx.scipy.sparse
import numpy as np

from gpupca._types import Array, DType
from gpupca.backends.cuda.transfer import device_dtype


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


def dense(matrix: Array) -> Array:
    """In column-major order. CuPy's `toarray` would copy the matrix and sort it twice, however tidy it is."""
    import cupyx.cusparse  # Here, so that dense work needs no cuSPARSE.

    matrix = tidy(matrix)
    if not matrix.nnz:
        return cupy.zeros(matrix.shape, dtype=matrix.dtype)
    return cupyx.cusparse.sparseToDense(matrix if matrix.dtype.kind == "f" else matrix.astype(np.float32))


def parts(matrix: Array) -> list[tuple[Array, DType]]:
    """The three arrays of a tidy matrix, each with the dtype to send it in."""
    if max(matrix.nnz, *matrix.shape) >= 2**31:
        raise MemoryError(f"A sparse block of shape {matrix.shape} is too large for 32-bit indices.")
    index = np.dtype(np.int32)
    return [
        (matrix.data[: matrix.nnz], device_dtype(matrix.dtype)),
        (matrix.indices[: matrix.nnz], index),
        (matrix.indptr, index),
    ]


def assemble(arrays: list[Array], layout: str, shape: tuple[int, int]) -> Array:
    """The matrix whose `parts` are these arrays on the card. cuSPARSE needs its values to be floats."""
    values, indices, pointers = arrays
    values = values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, copy=False)
    build = cupyx.scipy.sparse.csr_matrix if layout == "csr" else cupyx.scipy.sparse.csc_matrix
    # Given the arrays, CuPy's constructor would wait for the card to check them, and again for their order.
    matrix = build(shape, dtype=values.dtype)
    matrix.data, matrix.indices, matrix.indptr = values, indices, pointers
    matrix.has_canonical_format = True
    return matrix
