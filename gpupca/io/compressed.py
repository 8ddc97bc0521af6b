"""Sparse matrices from files. SciPy trusts their indices, so they are checked here first."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpupca._types import Array
from gpupca.io.errors import check_claim, check_matrix, reading
from gpupca.io.stored import check_filled, detached, loadable
from gpupca.sources.base import ROWS, Source
from gpupca.sources.csr import RUN, SparseSource, StoredCsr

KIND = "a sparse matrix"


def check_extent(path: Path, shape: tuple[int, ...]) -> None:
    """Even an empty sparse matrix needs memory for each row or column."""
    check_claim(path, shape, 8 * sum(shape), lambda: sum(file.stat().st_size for file in [path, *path.rglob("*")]))


def held(path: Path, matrix: Any) -> Source:
    """A matrix that its library has loaded whole."""
    check_matrix(path, matrix.shape, matrix.dtype)
    check_extent(path, matrix.shape)
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return SparseSource(matrix)


def compressed(path: Path, data: Any, indices: Any, starts: Any, shape: tuple[int, int]) -> Source:
    """The CSR matrix whose three arrays are datasets of HDF5 or Zarr."""
    check_matrix(path, shape, data.dtype)
    check_extent(path, shape)
    check_filled(f"{data.name} in {path}", data)
    return CompressedRows(path, detached(data), detached(indices), loadable(path, starts), shape)


class CompressedRows(StoredCsr):
    def __init__(self, path: Path, data: Any, indices: Any, starts: Any, shape: tuple[int, int]) -> None:
        if starts.shape != (shape[0] + 1,):
            raise ValueError(f"its shape {shape} does not agree with its {starts.shape[0]:,} index pointers")
        indptr = starts[:].astype(np.int64)
        if indptr[0] or indptr[-1] > min(data.shape[0], indices.shape[0]) or (np.diff(indptr) < 0).any():
            raise ValueError(f"its index pointers do not rise from 0 to its {data.shape[0]:,} values")
        # SciPy's sparse matrices hold neither 16-bit floats nor swapped bytes.
        dtype = np.dtype(np.float32) if data.dtype == np.float16 else data.dtype.newbyteorder("=")
        super().__init__(data, indices, indptr, shape[1], dtype)
        self.path = path

    def indptr(self, axis: int) -> Array:
        return self._indptr if axis == ROWS else self._column_indptr

    @cached_property
    def _column_indptr(self) -> Array:
        """It takes a pass over the indices, as each block of columns will."""
        d = self.shape[1]
        counts = np.zeros(d + 1, np.int64)
        with reading(self.path, KIND):
            for at in range(0, int(self._indptr[-1]), step := max(RUN, d)):
                counts[1:] += np.bincount(self._indices[at : at + step].astype(np.int64).clip(0, d - 1), minlength=d)
        return counts.cumsum()

    def _load(self, rows: slice) -> Array:
        with reading(self.path, KIND):
            block = super()._load(rows)
            block.check_format(full_check=True)
        block.sum_duplicates()
        return block
