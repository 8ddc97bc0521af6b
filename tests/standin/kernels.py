"""RawKernel. A launch runs a NumPy model of the kernel."""

import re

import numpy as np

from gpupca.backends.cpu import CPU
from tests.standin import machine
from tests.standin.arrays import ndarray, values_of


class RawKernel:
    def __init__(self, code, name):
        self.code, self.name = code, name
        self.indptr = ["*" in parameter for parameter in _kernels(code)[name].split(",")]

    def __call__(self, grid, block, args):
        machine.load("nvrtc")
        (grid,), (block,) = grid, block
        if not (0 < grid < 2**31 and 0 < block <= 1024):
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")
        for pointer, argument in zip(self.indptr, args, strict=True):
            if not isinstance(argument, ndarray | np.uint64 if pointer else np.int64):
                raise machine.Misuse(f"{self.name} was given a {type(argument)}")
        with np.errstate(all="ignore"):
            MODELS[self.name](*values_of(args))


def _kernels(code):
    return dict(re.findall(r"__global__ void (\w+)\(([^)]*)\)", code))


def _view(array, shape, strides):
    return machine.strided(array.ctypes.data, array.dtype, tuple(map(int, shape)), tuple(map(int, strides)))


def _shift_columns(block, rows, columns, down, along, lanes, _, sums, shift, factor, out, *out_strides):
    values = _view(block, (rows, columns), (down, along)).astype(shift.dtype) - shift
    out = _view(out, (rows, columns), out_strides)
    out[...] = values * factor if np.ndim(factor) else values
    sums[...] = 0
    sums[0, :, 0] = out.sum(axis=0, dtype=np.float64)


def _square_columns(block, rows, columns, down, along, lanes, _, sums):
    values = _view(block, (rows, columns), (down, along))
    sums[...] = 0
    sums[0, :, 0] = np.square(values if values.dtype == np.float32 else values.astype(float)).sum(axis=0, dtype=float)


def _round_columns(block, rows, columns, down, along, lanes, _, sums, dropped, seed):
    values, lanes = _view(block, (rows, columns), (down, along)), int(lanes)
    before = values.astype(float)
    CPU.round(values, 24 - int(dropped), int(seed))
    errors = values - before
    for total, terms in zip(sums, (before**2, before * errors, errors**2), strict=True):
        total[...] = np.pad(terms, ((0, -len(terms) % lanes), (0, 0))).reshape(-1, lanes, columns).sum(axis=0).T


MODELS = {"shift_columns": _shift_columns, "square_columns": _square_columns, "round_columns": _round_columns}
