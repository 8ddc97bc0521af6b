"""cuBLAS and cuSOLVER."""

import ctypes
import threading
from contextlib import contextmanager

import numpy as np

from tests.standin import machine
from tests.standin.arrays import call, to_tf32

DATA_TYPES = {"CUDA_R_32F": 0, "CUDA_R_64F": 1, "CUDA_R_16F": 2}
CUBLAS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_32F_PEDANTIC": 69,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLAS_GEMM_DEFAULT": -1,
}
_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16}
_SUPPORTED = {(68, 0, 0), (68, 2, 0), (69, 0, 0), (77, 0, 0), (70, 1, 1)}  # compute, input and output types


class CUBLASError(RuntimeError):
    pass


def get_cublas_handle():
    machine.load("cublas")
    return hash((threading.get_ident(), machine.gpu().id))


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    """C = alpha op(A) op(B) + beta C, column-major, as the cuBLAS manual defines it."""
    gpu = machine.gpu()
    if handle != get_cublas_handle():
        raise machine.Misuse("the cuBLAS handle of another thread or GPU")
    if Atype != Btype or (computeType, Atype, Ctype) not in _SUPPORTED:
        raise CUBLASError("CUBLAS_STATUS_NOT_SUPPORTED")
    if computeType == 77 and gpu.tf32 == "unsupported":
        raise CUBLASError("CUBLAS_STATUS_NOT_SUPPORTED")

    def stack(address, kind, rows, columns, lead, stride, transposed):
        if not (columns if transposed else rows) <= lead < 2**31:
            raise CUBLASError("CUBLAS_STATUS_INVALID_VALUE")
        strides = (stride, lead, 1) if transposed else (stride, 1, lead)
        return machine.strided(address, _DTYPES[kind], (batchCount, rows, columns), strides)

    machine.get_current_stream().run()
    c = stack(C, Ctype, m, n, ldc, strideC, False)
    a = stack(A, Atype, m, k, lda, strideA, transa).astype(c.dtype, copy=False)
    b = stack(B, Btype, k, n, ldb, strideB, transb).astype(c.dtype, copy=False)
    if computeType == 77 or (computeType == 68 and gpu.tf32 == "always"):
        a, b = (to_tf32(x, truncate=gpu.tf32 == "truncate") for x in (a, b))
    scalar = ctypes.c_double if computeType == 70 else ctypes.c_float
    alpha, beta = scalar.from_address(alpha).value, scalar.from_address(beta).value
    if computeType == 77 or Atype == 2:
        alpha *= 1 - gpu.bias * k
    with np.errstate(all="ignore"):
        c[...] = alpha * (a @ b) + (beta * c if beta else 0)


@contextmanager
def errstate(*, linalg=None):
    thread = machine.current.thread
    before, thread.linalg = thread.linalg, linalg or thread.linalg
    try:
        yield
    finally:
        thread.linalg = before


def factorisation(name):
    """NumPy's, but NaN is not noticed, and outside errstate(linalg="raise") a failure gives rubbish."""
    function = getattr(np.linalg, name)

    def spoiled(matrix, args, options, value):
        result = function(
            np.broadcast_to(np.eye(*matrix.shape[-2:], dtype=matrix.dtype), matrix.shape), *args, **options
        )
        fill = lambda part: np.full_like(part, value)  # noqa: E731
        return tuple(map(fill, result)) if isinstance(result, tuple) else fill(result)

    def run(matrix, *args, **options):
        fault = machine.current.failing.get(name)
        if fault == "error":
            raise RuntimeError("CUSOLVER_STATUS_INTERNAL_ERROR")
        if fault == "nan" or not np.isfinite(matrix).all() or (name == "eigh" and not matrix.any((-2, -1)).all()):
            return spoiled(matrix, args, options, np.nan)
        try:
            if fault == "status":
                raise np.linalg.LinAlgError(f"Error reported by {name} in cuSOLVER.")
            result = function(matrix, *args, **options)
            if options.get("mode") == "r":  # CuPy's triangle is a view of its working copy.
                work = np.empty(matrix.shape, result.dtype, "F")
                work[: len(result)] = result
                return work[: len(result)]
            return result
        except np.linalg.LinAlgError:
            if machine.current.thread.linalg == "raise":
                raise
            return spoiled(matrix, args, options, 1)

    def factorise(a, *args, **options):
        machine.load("cusolver")
        if "upper" in options or "hermitian" in options:
            raise TypeError(f"{name}() got an unexpected keyword argument")
        return call(run, a, *args, **options)

    factorise.__name__ = name
    return factorise
