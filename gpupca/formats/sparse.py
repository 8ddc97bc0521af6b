"""Sparse matrices from files. SciPy trusts their indices, so they are checked here first."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from gpupca.backends.base import Array
from gpupca.formats.refusals import check_claim, check_matrix, reading
from gpupca.formats.stored import detached
from gpupca.formats.views import SMALL_BYTES
from gpupca.sources.base import Source
from gpupca.sources.sparse import SparseSource


def check_extent(path: Path, shape: tuple[int, ...]) -> None:
    """Even an empty sparse matrix needs memory for each row or column."""
    check_claim(path, shape, 8 * sum(shape), lambda: path.stat().st_size)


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
    if path.is_file():
        check_extent(path, shape)
    source = CompressedRows(path, detached(data), detached(indices), starts, shape)
    small = data.shape[0] * (data.dtype.itemsize + indices.dtype.itemsize) <= SMALL_BYTES
    return SparseSource(source.read(slice(0, shape[0]), slice(0, shape[1]))) if small else source


class CompressedRows(Source):
    def __init__(self, path: Path, data: Any, indices: Any, starts: Any, shape: tuple[int, int]) -> None:
        if starts.shape != (shape[0] + 1,):
            raise ValueError(f"its shape {shape} does not agree with its {starts.shape[0]:,} index pointers")
        self.path, self.data, self.indices, self.starts = path, data, indices, starts[:].astype(np.int64)
        # SciPy's sparse matrices hold neither 16-bit floats nor swapped bytes.
        self.dtype = np.dtype(np.float32) if data.dtype == np.float16 else data.dtype.newbyteorder("=")
        self.shape, self.nonzeros, self.on_disk, self.grain = shape, int(self.starts[-1]), True, (1, shape[1])

    def read(self, rows: slice, columns: slice) -> Array:
        starts = self.starts[rows.start : rows.stop + 1]
        if columns.stop - columns.start < self.shape[1] and len(starts) > 2 and starts[-1] - starts[0] > 2**21:
            middle = (rows.start + rows.stop) // 2  # Whole rows are read, so take few at a time.
            halves = slice(rows.start, middle), slice(middle, rows.stop)
            return scipy.sparse.vstack([self.read(half, columns) for half in halves], format="csr")
        span = slice(int(starts[0]), int(starts[-1]))
        with reading(self.path, "a sparse matrix"):
            indices = self.indices[span]
            pointers = (starts - span.start).astype(np.int32 if len(indices) < 2**31 else np.int64)
            block = scipy.sparse.csr_array(
                (self.data[span].astype(self.dtype, copy=False), indices, pointers), (len(starts) - 1, self.shape[1])
            )
            block.check_format(full_check=True)
        block.sum_duplicates()
        return block if columns.stop - columns.start == self.shape[1] else block[:, columns]
