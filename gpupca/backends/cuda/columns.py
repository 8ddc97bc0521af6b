"""Launches the kernels of columns.cu, each of which reads a block once."""

from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from gpupca._types import Array, DType
from gpupca.backends.cuda.products import padded

C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
    "bfloat16": "Bfloat16",
    "float16": "__half",
    "float32": "float",
    "float64": "double",
}
GROUP = 256  # threads in a CUDA block
THREADS = 2**19  # in a launch: about twice what the largest GPUs hold at once
WARP = 32
_FLOAT32_BITS = 24  # significant ones


def source(stored: str, math: str, out: str) -> str:
    """The CUDA C for these dtypes."""
    types = {"Stored": stored, "Math": math, "Out": out, "Sum": "float64" if out == "float64" else "float32"}
    return "\n".join(
        [
            "#include <cuda_fp16.h>",
            "struct Bfloat16 { unsigned short bits; };",
            *(f"typedef {C_TYPES[dtype]} {alias};" for alias, dtype in types.items()),
            files(__package__).joinpath("columns.cu").read_text(),
        ]
    )


def shifted(block: Array, shift: Array, factor: Array | None, dtype: DType) -> tuple[Array, Array]:
    """`(block - shift) * factor` as `dtype`, and a row of partial sums for each of its columns."""
    out = _aligned_like(block, dtype)
    shift = cupy.ascontiguousarray(shift)
    if factor is not None:
        factor = cupy.ascontiguousarray(factor, dtype=shift.dtype)
    if shift.shape != block.shape[1:] or (factor is not None and factor.shape != shift.shape):
        raise ValueError(f"A block of shape {block.shape} needs one shift and one factor for each column.")
    kernel = _kernel("shift_columns", block.dtype, shift.dtype, out.dtype)
    null = np.uint64(0)
    return out, _sweep(kernel, block, shift, null if factor is None else factor, out, *_strides(out))[0]


def squares(block: Array) -> Array:
    """Float32 and float16 are squared in float32: fits ask this of every block, and most GPUs are slow at float64."""
    math = np.dtype(np.float32 if block.dtype in (np.float16, np.float32) else np.float64)
    return _sweep(_kernel("square_columns", block.dtype, math, math), block)[0].sum(axis=1)


def round_at_random(block: Array, bits: int, seed: int) -> Array:
    """As `Backend.round`. The threads' sums are independent, so their squares add up to the variance of the total."""
    kernel = _kernel("round_columns", block.dtype, block.dtype, block.dtype)
    squares, change, residue = _sweep(kernel, block, np.int64(_FLOAT32_BITS - bits), np.int64(seed), results=3)
    return cupy.stack([squares, change, change * change, residue]).sum(axis=2)


@cache
def _kernel(name: str, stored: DType, math: DType, out: DType) -> Any:
    return cupy.RawKernel(source(stored.name, math.name, out.name), name)


def _sweep(kernel: Any, block: Array, *rest: object, results: int = 1) -> Array:
    """Partial sums, of shape (results, columns, threads for each column)."""
    rows, columns = block.shape
    if not block.size:
        return cupy.zeros((results, columns, 1), dtype=np.float64)
    down = _runs_down(block)
    n_threads = min(max(THREADS // columns, WARP if down else 1), -(-rows // WARP))
    sums = cupy.empty((results, columns, n_threads), dtype=np.float64)
    layout = np.int64(rows), np.int64(columns), *_strides(block), np.int64(n_threads), np.int64(down)
    kernel((-(-columns * n_threads // GROUP),), (GROUP,), (block, *layout, sums, *rest))
    return sums


def _runs_down(block: Array) -> bool:
    return bool(abs(block.strides[0]) < abs(block.strides[1]))


def _strides(array: Array) -> list[np.int64]:
    return [np.int64(stride // array.itemsize) for stride in array.strides]


def _aligned_like(block: Array, dtype: DType) -> Array:
    """An empty matrix whose rows, unless short, start at multiples of 16 bytes, as tensor cores prefer."""
    if _runs_down(block):
        return _aligned_like(block.T, dtype).T
    rows, columns = block.shape
    return cupy.empty((rows, padded(columns, np.dtype(dtype))), dtype=dtype)[:, :columns]
