"""Chunks of a stream kept in a temporary file, so that they can be read again."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from gpupca._types import Array, is_sparse
from gpupca.sources.base import ROWS, Source
from gpupca.sources.dense import ArraySource
from gpupca.sources.npy import BytesSource
from gpupca.sources.stored_csr import StoredCsr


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
        return _SparseChunk(chunk, self._append(chunk.data[None]), self._append(chunk.indices[None]))

    def _append(self, chunk: Array) -> Source:
        data = chunk.ravel().view(np.uint8)
        with self.open() as file:
            offset, written = file.seek(0, 2), 0
            try:
                while written < len(data):
                    written += file.write(data[written:].data)
            except OSError as error:
                file.truncate(offset)
                raise OSError(
                    error.errno,
                    f"Cannot spool the stream to {tempfile.gettempdir()}: {error.strerror}. "
                    "Point TMPDIR at a larger disk, or allow more memory.",
                ) from error
        return _DenseChunk(self, chunk, offset)


class _DenseChunk(BytesSource):
    def __init__(self, spool: Spool, chunk: Array, offset: int) -> None:
        super().__init__("The temporary file", chunk.shape, chunk.dtype, offset)
        self._spool = spool

    def open(self) -> Any:
        return self._spool.open()

    def __reduce__(self) -> tuple[Any, ...]:
        return ArraySource, (self.block(ROWS, slice(0, self.shape[0])),)


class _SparseChunk(StoredCsr):
    def __init__(self, chunk: Array, values: Source, indices: Source) -> None:
        self._kind, self._pointers, self._parts = type(chunk), chunk.indptr, (values, indices)
        self.shape, self.dtype, self.nonzeros, self.chunk_shape = (
            chunk.shape,
            chunk.dtype,
            chunk.nnz,
            (1, chunk.shape[1]),
        )

    def _matrix(self, stored: slice, pointers: Array) -> Array:
        values, indices = (part.read(slice(0, 1), stored)[0] for part in self._parts)
        return self._kind((values, indices, pointers), shape=(len(pointers) - 1, self.shape[1]))
