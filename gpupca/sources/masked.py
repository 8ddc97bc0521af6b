"""Masked arrays and other libraries' datasets, read as plain arrays with NaN for each masked value."""

import threading
from contextlib import nullcontext
from typing import Any

import numpy as np

from gpupca._types import F64, Array, DType, is_integer, is_long
from gpupca.sources.integers import check_digits

_ONE_AT_A_TIME = threading.Lock()  # netCDF4 and PyTables crash if two threads read at once.


class Unmasked:
    """Only the part that is asked for is read and filled."""

    def __init__(self, stored: Any) -> None:
        self.stored, self.shape, self.dtype = stored, tuple(map(int, stored.shape)), np.dtype(stored.dtype)
        self.chunks = _chunk_shape(stored)
        if self.dtype != F64 and self.shape:
            empty = self._read((slice(0, 0),) * len(self.shape))  # netCDF4 unpacks to another dtype than it declares.
            masks = np.ma.isMaskedArray(empty) or getattr(stored, "mask", None) is True
            self.dtype = F64 if masks and is_integer(empty.dtype) else empty.dtype
            if masks and is_long(empty.dtype) and len(self.shape) > 1:
                check_digits(self._read((..., slice(None, None, self.shape[-2] // 1024 | 1), slice(None))))

    def __getitem__(self, index: Any) -> Array:
        block = self._read(index)
        if is_integer(self.dtype) and np.ma.is_masked(block):
            raise ValueError(f"Part of the input is masked, and {self.dtype} has no NaN. Convert it to floats.")
        return filled(block, self.dtype)

    def _read(self, index: Any) -> Array:
        library = type(self.stored).__module__.partition(".")[0]
        with _ONE_AT_A_TIME if library in ("netCDF4", "tables") else nullcontext():
            return np.asanyarray(self.stored[index])


def filled(block: Array, dtype: DType) -> Array:
    block = block.astype(dtype, copy=False)
    return block.filled(np.nan) if np.ma.is_masked(block) else np.asarray(block)


def _chunk_shape(stored: Any) -> Any:
    """By netCDF4's name for it, PyTables', or that of h5py and Zarr."""
    if hasattr(type(stored), "chunking"):
        shape = stored.chunking()
    else:
        shape = getattr(stored, "chunkshape", None) or getattr(stored, "chunks", None)
    regular = isinstance(shape, (list, tuple)) and all(map(np.isscalar, shape))
    return tuple(map(int, shape)) if regular else None
