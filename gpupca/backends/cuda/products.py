"""Matrix products through cuBLAS, and the self-tests that a GPU must pass before a precision is used.

Each product names its precision, so that CUPY_TF32 changes none of them.
"""

from dataclasses import replace

import cupy
import numpy as np
from cupy.lib.stride_tricks import as_strided
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.libs import cublas

from gpupca._types import Array, DType
from gpupca.backends.protocol import Precision

# Tensor cores truncate as they add, so their error grows with the length of a sum. Sums over more
# rows than this are cut into runs, which also gives narrow data enough products to fill the GPU.
RUN = 2048
LONGEST = 2**31 - 1  # cuBLAS counts in 32 bits

_LONG_SUM = 4 * RUN  # terms, from which a float32 product with a small result is also cut into runs
_ALIGNMENT = 16  # bytes; cuBLAS's fast kernels need rows that start and end at multiples of it
_MAX_BATCH = 2**15  # products in one call
_SHORT_ROW = 64  # values; padding would add too much to these

TF32 = Precision("tf32", np.dtype(np.float32), run=RUN, bits=11)
# For 8-bit data: float16 holds integers up to 2,048, so each product is exact.
FLOAT16 = Precision("float16", np.dtype(np.float16), run=RUN)

_FIRST_CAPABILITY = {TF32: (8, 0), FLOAT16: (7, 0)}
_LONG_RUN_ERROR = 1.5e-5  # in any entry; a GPU that truncates more gets runs half as long, which halves its bias
_WORST_ERROR = 1e-4  # beyond it, even well-conditioned data would need a finer precision

_TYPES = {2: runtime.CUDA_R_16F, 4: runtime.CUDA_R_32F, 8: runtime.CUDA_R_64F}
_float32 = cublas.CUBLAS_COMPUTE_32F


def test_float32() -> None:
    """Settings such as NVIDIA_TF32_OVERRIDE=1 may give float32 products to TF32. The pedantic type forbids it."""
    global _float32
    matrix = cupy.asarray(np.full((128, 128), 1 + 2.0**-12, np.float32))  # TF32 makes these 1.
    for _ in range(2):
        if abs(matmul(matrix, matrix).get() / 128 - (1 + 2.0**-11)).max() < 2.0**-14:
            return
        _float32 = cublas.CUBLAS_COMPUTE_32F_PEDANTIC
    raise ArithmeticError("cuBLAS does not multiply float32 in full precision")


def padded(length: int, dtype: DType) -> int:
    """The length to store a row of this one in."""
    return length + -length % (_ALIGNMENT // dtype.itemsize) if length > _SHORT_ROW else length


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for dense vectors and matrices of one float dtype."""
    if a.ndim == 1:
        return matmul(a[None, :], b)[0]
    if b.ndim == 1:
        return matmul(a, b[:, None])[:, 0]
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"Matrices of shapes {a.shape} and {b.shape} cannot be multiplied.")
    if not (a.size and b.size):
        return cupy.zeros((a.shape[0], b.shape[1]), dtype=a.dtype)
    if a.dtype == np.float32 and len(b) >= _LONG_SUM and min(len(a), b.shape[1]) <= RUN // 8:
        return cross(a.T, b).astype(np.float32, copy=False)
    out = cupy.empty((1, a.shape[0], b.shape[1]), dtype=a.dtype)
    _multiply_runs(a, b, out)
    return out[0]


def stacked(a: Array, b: Array) -> Array:
    """`a @ b` for two stacks of one length and float dtype. A transposed or broadcast stack is not copied."""
    if not (a.size and b.size):
        return cupy.zeros((len(a), a.shape[1], b.shape[2]), dtype=a.dtype)
    out = cupy.empty((len(a), a.shape[1], b.shape[2]), dtype=a.dtype)
    a, b = (x if x.strides[0] >= 0 and _addressing(x[0]) else x.copy() for x in (a, b))
    _multiply(a[0], a.strides[0], b[0], b.strides[0], out)
    return out


def cross(block: Array, other: Array, tf32: bool = False, run: int = RUN) -> Array:
    """`block.T @ other`. Runs of rows are multiplied in batches, and summed in float64."""
    rows, height = block.shape
    width = other.shape[1]
    dtype = np.promote_types(block.dtype, np.float32)
    if not (block.size and other.size):
        return cupy.zeros((height, width), dtype=dtype)
    if dtype == np.float64:  # It needs no short runs, only enough of them to fill the GPU.
        run = max(run, 64 * width)
    block, other = _widened(block), _widened(other)
    # The stack takes no more room than the block, so wide blocks need a few batches. Each is added to the
    # last outside the tensor cores, with ordinary rounding.
    count = max(min(rows // max(run, 2 * min(height, width)), _MAX_BATCH), 1)
    stack = cupy.empty((count, block.shape[1], padded(other.shape[1], dtype)), dtype=dtype)[..., : other.shape[1]]
    start = 0
    while start < rows:
        runs = max(min((rows - start) // run, count), 1)
        part = slice(start, start + runs * run)
        _multiply_runs(block[part].T, other[part], stack[:runs], tf32=tf32, add=start > 0)
        start = part.stop
    stack = stack[:, :height, :width]
    return stack[0] if count == 1 else stack.sum(axis=0, dtype=np.float64)


def _widened(block: Array) -> Array:
    """With the padding at the end of its rows, if it has any. What that holds reaches only the result's padding."""
    aligned = block.data.ptr % _ALIGNMENT == 0 and block.strides[0] % _ALIGNMENT == 0
    width = padded(block.shape[1], block.dtype)
    if width == block.shape[1] or not aligned or block.strides[1] != block.itemsize:
        return block
    return as_strided(block, (len(block), width), block.strides)


def _multiply_runs(a: Array, b: Array, out: Array, *, tf32: bool = False, add: bool = False) -> None:
    """Divide the inner dimension into one run for each matrix of `out`, which gets `a[:, run] @ b[run]`."""
    run = len(b) // len(out)
    a, b = (x if _addressing(x) else x.copy() for x in (a, b))
    _multiply(a[:, :run], run * a.strides[1], b[:run], run * b.strides[0], out, tf32=tf32, add=add)


def _multiply(a: Array, a_step: int, b: Array, b_step: int, out: Array, tf32: bool = False, add: bool = False) -> None:
    """The first matrix of `out` gets `a @ b`, and each of the next the product of those a step of bytes further on."""
    count, rows, columns = out.shape
    a_layout, b_layout = _addressing(a), _addressing(b)
    if max(count, rows, len(b), columns) > LONGEST or not (a_layout and b_layout):
        raise MemoryError(f"cuBLAS cannot multiply matrices of shapes {a.shape} and {b.shape}.")
    (a_op, a_lead), (b_op, b_lead) = a_layout, b_layout
    single = cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else _float32
    compute = {2: cublas.CUBLAS_COMPUTE_32F, 4: single, 8: cublas.CUBLAS_COMPUTE_64F}[a.itemsize]
    out_lead = out.strides[1] // out.itemsize if rows > 1 else columns
    alpha, beta = np.array(1, out.dtype), np.array(add, out.dtype)
    # cuBLAS is column-major: to it, a row-major matrix is the transpose. So ask for b.T @ a.T.
    cublas.gemmStridedBatchedEx(
        cupy.cuda.device.get_cublas_handle(), b_op, a_op, columns, rows, len(b),
        alpha.ctypes.data,
        b.data.ptr, _TYPES[b.itemsize], b_lead, b_step // b.itemsize,
        a.data.ptr, _TYPES[a.itemsize], a_lead, a_step // a.itemsize,
        beta.ctypes.data,
        out.data.ptr, _TYPES[out.itemsize], out_lead, out.strides[0] // out.itemsize,
        count, compute, cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip


def _addressing(matrix: Array) -> tuple[int, int] | None:
    """The matrix's operation and leading dimension, or None if cuBLAS cannot address it."""
    for view, operation in (matrix, cublas.CUBLAS_OP_N), (matrix.T, cublas.CUBLAS_OP_T):
        rows, columns = view.shape
        lead = view.strides[0] // view.itemsize if rows > 1 else columns
        if (columns == 1 or view.strides[1] == view.itemsize) and columns <= lead <= LONGEST:
            return operation, lead
    return None


def syrk(block: Array, precision: Precision) -> Array:
    block = block.astype(precision.dtype, copy=False)
    return cross(block, block, tf32=precision.name == TF32.name, run=precision.run or RUN)


def tested(precision: Precision, capability: tuple[int, int]) -> Precision | None:
    """The precision with the error that it shows on the current GPU, or None if it is of no use there."""
    if capability < _FIRST_CAPABILITY[precision]:
        return None
    try:
        error = _largest_error(precision)
        if error > _LONG_RUN_ERROR:
            precision = replace(precision, run=precision.run // 2)
            error = _largest_error(precision)
    except cublas.CUBLASError:
        return None
    return replace(precision, error=error) if error <= _WORST_ERROR else None


def _largest_error(precision: Precision) -> float:
    """Of two full runs, with a factor common to all columns, so that sums grow and any truncation shows."""
    random = np.random.default_rng(0)
    shape = (2 * precision.run, 32)
    sample = random.uniform(-170, 170, shape) + random.uniform(-85, 85, (shape[0], 1))
    sample = (sample.astype(np.float16) if precision.bits else sample.round()).astype(np.float64)  # no rounding needed
    product = syrk(cupy.asarray(sample.astype(precision.dtype)), precision).get()
    exact = sample.T @ sample
    norms = np.sqrt(exact.diagonal())
    return float((abs(product - exact) / np.outer(norms, norms)).max())
