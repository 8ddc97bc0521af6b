"""Chunks of a stream kept in a temporary file, so that they can be read again."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from gpupca._types import Array, HostArray, is_sparse
from gpupca.sources.base import ROWS, Source
from gpupca.sources.csr import StoredCsr
from gpupca.sources.dense import ArraySource
from gpupca.sources.npy import BytesSource


class Spool:
    """The file has no name, so it goes when its last chunk does, or when the process ends, however it ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="gpupca-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, ()  # Its chunks are pickled by value.

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._lock:
            yield self._file

    def keep(self, chunk: Array) -> Source:
        """Append a host chunk."""
        if not is_sparse(chunk):
            return self._append(chunk)
        chunk = chunk.tocsr()
        values = _Vector(self._append(chunk.data[None]))
        indices = _Vector(self._append(chunk.indices[None]))
        return StoredCsr(values, indices, chunk.indptr, chunk.shape[1], chunk.dtype)

    def _append(self, chunk: HostArray) -> Source:
        unwritten = chunk.ravel().view(np.uint8)
        with self.open() as file:
            offset = file.seek(0, os.SEEK_END)
            try:
                while len(unwritten):
                    unwritten = unwritten[file.write(unwritten.data) :]
            except OSError as error:
                file.truncate(offset)
                raise OSError(
                    error.errno,
                    f"Cannot spool the stream to {tempfile.gettempdir()}: {error.strerror}. "
                    "Point TMPDIR at a larger disk, or allow more memory.",
                ) from error
        return _Chunk(self, chunk, offset)


class _Chunk(BytesSource):
    def __init__(self, spool: Spool, chunk: HostArray, offset: int) -> None:
        super().__init__("The temporary file", chunk.shape, chunk.dtype, offset)
        self._spool = spool

    def open(self) -> AbstractContextManager[IO[bytes]]:
        return self._spool.open()

    def __reduce__(self) -> tuple[Any, ...]:
        return ArraySource, (self.block(ROWS, slice(0, self.shape[0])),)


@dataclass
class _Vector:
    row: Source  # of shape (1, length)

    def __getitem__(self, span: slice) -> HostArray:
        return self.row.read(slice(0, 1), span)[0]
