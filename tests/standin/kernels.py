"""RawKernel. A launch runs a NumPy model of the kernel or, on request, its own source built for the host."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.standin import machine
from tests.standin.arrays import ndarray, values_of

# Enough of CUDA for kernels whose threads never meet: no shared memory, barriers or atomics.
SHIM = """
#define __global__
#define __device__
struct Dim { unsigned int x; };
static thread_local Dim blockIdx, blockDim, threadIdx;
typedef _Float16 __half;
inline float __half2float(__half x) { return x; }
inline float __uint_as_float(unsigned int x) { float y; __builtin_memcpy(&y, &x, 4); return y; }
"""
LAUNCHER = """
extern "C" void launch_{name}(unsigned int grid, unsigned int size, {parameters}) {{
    blockDim.x = size;
    for (blockIdx.x = 0; blockIdx.x < grid; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < size; ++threadIdx.x) {name}({arguments});
}}
"""


class RawKernel:
    def __init__(self, code, name):
        self.code, self.name = code, name
        self.pointers = ["*" in parameter for parameter in _kernels(code)[name].split(",")]

    def __call__(self, grid, block, args):
        machine.load("nvrtc")
        (grid,), (block,) = grid, block
        if not (0 < grid < 2**31 and 0 < block <= 1024):
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")
        for pointer, argument in zip(self.pointers, args, strict=True):
            if not isinstance(argument, ndarray | None if pointer else np.int64):
                raise machine.Misuse(f"{self.name} was given a {type(argument)}")
        args = values_of(args)
        if machine.current.compiled:
            words = [ctypes.c_int64(a.ctypes.data if isinstance(a, np.ndarray) else int(a or 0)) for a in args]
            getattr(_build(self.code), f"launch_{self.name}")(grid, block, *words)
        else:
            with np.errstate(all="ignore"):
                MODELS[self.name](*args)


def can_compile():
    try:
        return bool(shutil.which("c++") and _build(""))
    except subprocess.CalledProcessError:  # an older compiler, with no _Float16
        return False


def _kernels(code):
    return dict(re.findall(r"__global__ void (\w+)\(([^)]*)\)", code))


@cache
def _build(code):
    launchers = [
        LAUNCHER.format(name=name, parameters=text, arguments=", ".join(re.findall(r"(\w+)\s*(?:,|$)", text)))
        for name, text in _kernels(code).items()
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cuda_fp16.h").write_text(SHIM)
        (folder / "kernel.cpp").write_text("\n".join([code or SHIM, *launchers]))
        command = ["c++", "-shared", "-fPIC", "-I.", "kernel.cpp", "-o", "kernel.so"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return ctypes.CDLL(str(folder / "kernel.so"))


def _view(array, shape, strides):
    return machine.strided(array.ctypes.data, array.dtype, tuple(map(int, shape)), tuple(map(int, strides)))


def _shift_columns(block, rows, columns, down, along, lanes, _, sums, shift, factor, out, *out_strides):
    values = _view(block, (rows, columns), (down, along)).astype(shift.dtype) - shift
    out = _view(out, (rows, columns), out_strides)
    out[...] = values if factor is None else values * factor
    sums[...] = 0
    sums[:, 0] = out.sum(axis=0, dtype=np.float64)


def _square_columns(block, rows, columns, down, along, lanes, _, sums):
    values = _view(block, (rows, columns), (down, along))
    sums[...] = 0
    sums[:, 0] = np.square(values if values.dtype == np.float32 else values.astype(float)).sum(axis=0, dtype=float)


MODELS = {"shift_columns": _shift_columns, "square_columns": _square_columns}
