"""Matrices stored as plain bytes in a file.

They are read, not mapped: mapped pages would count as the process's memory, and a file cut short would kill it.
"""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from gpupca._types import DType, HostArray, check_real
from gpupca.files import PathLike, atomic
from gpupca.sources.base import Source
from gpupca.sources.dense import check_matrix, contiguous_chunk_shape

_READ_AHEAD = 2**12  # bytes; the system reads shorter runs ahead by itself


class BytesSource(Source):
    """A matrix in C or Fortran order, from `offset` in whatever file `open` gives."""

    on_disk = True

    def __init__(self, name: str, shape: tuple[int, int], dtype: DType, offset: int, fortran: bool = False) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.offset = offset
        self.fortran = fortran
        self.chunk_shape = contiguous_chunk_shape(shape, not fortran, dtype.itemsize, seeks=True)

    def open(self) -> AbstractContextManager[Any]:
        return Path(self.name).open("rb", buffering=0)

    def read(self, rows: slice, columns: slice) -> HostArray:
        lines, part = (columns, rows) if self.fortran else (rows, columns)
        length = self.shape[0 if self.fortran else 1]
        block = np.empty((lines.stop - lines.start, part.stop - part.start), self.dtype)
        runs = block.reshape(1, -1) if block.shape[1] == length else block
        with self.open() as file:
            for line, run in enumerate(runs.view(np.uint8), lines.start):
                file.seek(self.offset + (line * length + part.start) * self.dtype.itemsize)
                unread = run
                while len(unread):
                    if not (count := file.readinto(unread)):
                        raise ValueError(f"{self.name} was truncated while it was being read. Write or copy it again.")
                    unread = unread[count:]
                if hasattr(os, "posix_fadvise") and len(run) >= _READ_AHEAD:
                    # The next block follows on: have the disk fetch it while this one is multiplied.
                    os.posix_fadvise(file.fileno(), file.tell(), len(run), os.POSIX_FADV_WILLNEED)
        return block.T if self.fortran else block


class NpySource(BytesSource):
    """With `flatten`, each item of a stack, such as an image, becomes one row."""

    def __init__(self, path: PathLike, flatten: bool = False) -> None:
        with Path(path).open("rb") as file:
            try:
                is_version_1 = npy.read_magic(file) == (1, 0)
                read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
                shape, fortran, dtype = read_header(file)
            except Exception as error:  # The header is parsed as Python, which fails in many ways.
                raise ValueError(f"{path} is not a .npy file, or its header is damaged: {error}") from error
            offset = file.tell()
            size = file.seek(0, os.SEEK_END)
        check_real(dtype, str(path))
        needed = offset + math.prod(shape) * dtype.itemsize
        if size < needed or min(shape, default=0) < 0:
            raise ValueError(
                f"{path} is truncated: {dtype} of shape {shape} takes {needed:,} bytes and the file has "
                f"{size:,}. Write or copy it again."
            )
        self.stored_shape: tuple[int, ...] = shape
        if flatten and len(shape) > 2:
            shape = (shape[0], math.prod(shape[1:]))
        super().__init__(str(path), check_matrix(shape, str(path)), dtype, offset, fortran)

    def read(self, rows: slice, columns: slice) -> HostArray:
        if not self.fortran or len(self.stored_shape) == 2:
            return super().read(rows, columns)
        # A Fortran stack stores each item's values in another order than the flattened row has them.
        item = self.stored_shape[1:]
        lines = np.ravel_multi_index(np.unravel_index(np.arange(columns.start, columns.stop), item), item, order="F")
        read = super().read
        return np.concatenate([read(rows, slice(line, line + 1)).T for line in lines.tolist()]).T


class NpySink:
    """Writes rows where they belong, in any order; the number of rows need not be known beforehand."""

    def __init__(self, file: IO[bytes], width: int, dtype: DType) -> None:
        self._file = file
        self._lock = threading.Lock()
        self.width = width
        self.dtype = dtype
        self.rows = 0
        self.write_header()
        self._offset = file.tell()

    def write_header(self) -> None:
        """NumPy pads a header so that the number of rows can grow in place."""
        self._file.seek(0)
        header = {"descr": npy.dtype_to_descr(self.dtype), "fortran_order": False, "shape": (self.rows, self.width)}
        npy.write_array_header_1_0(self._file, header)

    def __setitem__(self, span: slice, piece: HostArray) -> None:
        piece = np.ascontiguousarray(piece, self.dtype)
        with self._lock:
            self._file.seek(self._offset + span.start * self.width * self.dtype.itemsize)
            self._file.write(piece.reshape(-1).view(np.uint8).data)
            self.rows = max(self.rows, span.stop)


@contextmanager
def npy_sink(path: PathLike, width: int, dtype: DType) -> Iterator[NpySink]:
    with atomic(path) as draft, draft.open("wb") as file:
        sink = NpySink(file, width, dtype)
        yield sink
        sink.write_header()
