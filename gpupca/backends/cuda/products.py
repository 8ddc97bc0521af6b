"""Matrix products, each with its precision named, so that CUPY_TF32 changes none of them.

This is the only file that calls cuBLAS directly.
"""

import cupy
import numpy as np
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.libs import cublas

from gpupca.backends.base import Array

# Tensor cores truncate as they add, so their error grows with the length of a sum. Sums over more
# rows than this are cut into runs, which also gives narrow data enough products to fill the card.
RUN = 2048
LONGEST = 2**31 - 1  # cuBLAS counts in 32 bits

_TYPES = {2: runtime.CUDA_R_16F, 4: runtime.CUDA_R_32F, 8: runtime.CUDA_R_64F}


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for dense vectors and matrices of one float dtype."""
    if a.ndim == 1:
        return matmul(a[None, :], b)[0]
    if b.ndim == 1:
        return matmul(a, b[:, None])[:, 0]
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"Matrices of shapes {a.shape} and {b.shape} cannot be multiplied.")
    return _run_products(a, b, runs=1, tf32=False)[0]


def cross(block: Array, tf32: bool = False) -> Array:
    """`block.T @ block`. Runs of rows are multiplied as a batch, and added in float64."""
    rows, columns = block.shape
    # Float64 needs no short runs, only enough of them to fill the card.
    run = max(RUN, 64 * columns) if block.dtype == np.float64 else RUN
    if rows <= run:
        return _run_products(block.T, block, 1, tf32)[0]
    batch = max(rows // (2 * columns), 1) * run  # its products take no more room than the block
    whole = rows - rows % run
    starts = [*range(0, whole, batch), whole]
    total = cupy.zeros((columns, columns), dtype=np.float64)
    for start, stop in zip(starts, [*starts[1:], rows], strict=True):
        if part_rows := stop - start:
            part = block[start:stop]
            products = _run_products(part.T, part, max(part_rows // run, 1), tf32)
            total += products[0] if len(products) == 1 else products.sum(axis=0, dtype=np.float64)
    return total


def _run_products(a: Array, b: Array, runs: int, tf32: bool) -> Array:
    """The stack of `a[:, run] @ b[run]` over equal runs of the inner dimension; float32 from float16."""
    (rows, inner), columns = a.shape, b.shape[1]
    dtype = np.promote_types(a.dtype, np.float32)
    if not (a.size and b.size):
        return cupy.zeros((runs, rows, columns), dtype=dtype)
    a, a_op, a_lead = _operand(a)
    b, b_op, b_lead = _operand(b)
    if max(rows, inner, columns) > LONGEST:
        raise MemoryError(f"cuBLAS cannot multiply matrices of shapes {a.shape} and {b.shape}.")
    out = cupy.empty((runs, rows, columns), dtype=dtype)
    run = inner // runs
    single = cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else cublas.CUBLAS_COMPUTE_32F
    one, zero = np.ones(1, dtype), np.zeros(1, dtype)
    # cuBLAS is column-major: to it, a row-major matrix is the transpose. So ask for b.T @ a.T.
    cublas.gemmStridedBatchedEx(
        cupy.cuda.device.get_cublas_handle(), b_op, a_op, columns, rows, run,
        one.ctypes.data,
        b.data.ptr, _TYPES[b.itemsize], b_lead, run * b.strides[0] // b.itemsize,
        a.data.ptr, _TYPES[a.itemsize], a_lead, run * a.strides[1] // a.itemsize,
        zero.ctypes.data,
        out.data.ptr, _TYPES[out.itemsize], columns, rows * columns,
        runs, cublas.CUBLAS_COMPUTE_64F if dtype == np.float64 else single, cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip
    return out


def _operand(matrix: Array) -> tuple[Array, int, int]:
    """The matrix, copied only if cuBLAS cannot address it; its operation; and its leading dimension."""
    for view, operation in (matrix, cublas.CUBLAS_OP_N), (matrix.T, cublas.CUBLAS_OP_T):
        rows, columns = view.shape
        lead = view.strides[0] // view.itemsize if rows > 1 else columns
        if (columns == 1 or view.strides[1] == view.itemsize) and columns <= lead <= LONGEST:
            return matrix, operation, lead
    return cupy.ascontiguousarray(matrix), cublas.CUBLAS_OP_N, matrix.shape[1]
