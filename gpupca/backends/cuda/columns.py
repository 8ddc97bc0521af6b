"""Launches the kernels of columns.cu, which cast, shift, scale and sum a block in one reading."""

from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from gpupca.backends.base import Array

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
THREADS = 2**19  # in a launch: about twice what the largest cards hold at once
WARP = 32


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


def shifted(block: Array, shift: Array, factor: Array | None, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """`(block - shift) * factor` as `dtype`, and a row of partial sums for each of its columns."""
    out = _aligned_like(block, dtype)
    shift = cupy.ascontiguousarray(shift)
    if factor is not None:
        factor = cupy.ascontiguousarray(factor, dtype=shift.dtype)
    if shift.shape != block.shape[1:] or (factor is not None and factor.shape != shift.shape):
        raise ValueError(f"A block of shape {block.shape} needs one shift and one factor for each column.")
    kernel = _kernel("shift_columns", block.dtype, shift.dtype, out.dtype)
    return out, _sweep(kernel, block, shift, factor, out, *_strides(out))


def squares(block: Array) -> Array:
    """Float32 is squared as it is: the TF32 rung asks this of every block, and most cards are slow at float64."""
    math = block.dtype if block.dtype == np.float32 else np.dtype(np.float64)
    return _sweep(_kernel("square_columns", block.dtype, math, math), block).sum(axis=1)


def halves(block: Array) -> tuple[Array, Array]:
    """A float32 block as the leading 11 bits of each value, which TF32 holds exactly, and the rest."""
    if _runs_down(block):  # CuPy's own kernels run along rows
        high, low = halves(block.T)
        return high.T, low.T
    high, low = _aligned_like(block, block.dtype), _aligned_like(block, block.dtype)
    cupy.bitwise_and(block.view(np.uint32), np.uint32(0xFFFFE000), out=high.view(np.uint32))
    return high, cupy.subtract(block, high, out=low)


@cache
def _kernel(name: str, stored: np.dtype[Any], math: np.dtype[Any], out: np.dtype[Any]) -> Any:
    return cupy.RawKernel(source(stored.name, math.name, out.name), name)


def _sweep(kernel: Any, block: Array, *rest: object) -> Array:
    rows, columns = block.shape
    if not block.size:
        return cupy.zeros((columns, 1), dtype=np.float64)
    down = _runs_down(block)
    lanes = min(max(THREADS // columns, WARP if down else 1), -(-rows // WARP))
    sums = cupy.empty((columns, lanes), dtype=np.float64)
    layout = np.int64(rows), np.int64(columns), *_strides(block), np.int64(lanes), np.int64(down)
    kernel((-(-sums.size // GROUP),), (GROUP,), (block, *layout, sums, *rest))
    return sums


def _runs_down(block: Array) -> bool:
    return bool(abs(block.strides[0]) < abs(block.strides[1]))


def _strides(array: Array) -> list[np.int64]:
    return [np.int64(stride // array.itemsize) for stride in array.strides]


def _aligned_like(block: Array, dtype: np.dtype[Any]) -> Array:
    """An empty matrix whose rows, unless short, start at multiples of 16 bytes, as tensor cores prefer."""
    if _runs_down(block):
        return _aligned_like(block.T, dtype).T
    rows, columns = block.shape
    padding = -columns % (16 // np.dtype(dtype).itemsize) if columns > 64 else 0
    return cupy.empty((rows, columns + padding), dtype=dtype)[:, :columns]
