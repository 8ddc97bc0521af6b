"""Sparse matrices on the GPU."""

import cupy
import cupyx.scipy.sparse
import numpy as np

from gpupca._types import Array, DType
from gpupca.backends.sparse import compressed, summed


def on_gpu(array: Array) -> bool:
    return bool(cupyx.scipy.sparse.issparse(array))


def tidy(matrix: Array) -> Array:
    """CSR or CSC, sorted and free of duplicates. CuPy's products would tidy the caller's in place."""
    return summed(matrix if matrix.format in ("csr", "csc") else matrix.tocsr(copy=True))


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
    return [(matrix.data[: matrix.nnz], matrix.dtype), (matrix.indices[: matrix.nnz], index), (matrix.indptr, index)]


def assemble(arrays: list[Array], layout: str, shape: tuple[int, int]) -> Array:
    """The matrix whose `parts` are these arrays on the GPU. cuSPARSE needs its values to be floats."""
    values, indices, indptr = arrays
    values = values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, copy=False)
    build = cupyx.scipy.sparse.csr_matrix if layout == "csr" else cupyx.scipy.sparse.csc_matrix
    # CuPy would wait for the GPU to check the arrays, and again to check their order.
    matrix = compressed(build, values, indices, indptr, shape)
    matrix.has_canonical_format = True
    return matrix
