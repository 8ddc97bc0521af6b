"""Files are opened again for each block, so each read is followed by a check that the file is still the same."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISDIR
from typing import TypeVar

from gpupca._types import Array
from gpupca.io.errors import ReadError
from gpupca.io.matrices import Chunks, Matrix, chunks_of
from gpupca.sources.base import Source

T = TypeVar("T")


def identity(path: Path) -> int | None:
    """A number that differs once the file is written to or replaced. A folder may gain and lose entries."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino if S_ISDIR(status.st_mode) else hash((status.st_ino, status.st_size, status.st_mtime_ns))


def changed(path: Path) -> ReadError:
    return ReadError(f"{path} has changed since it was opened. Run again when nothing is writing to it.")


class Stamp:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._identity = identity(path)

    def check(self) -> None:
        if identity(self.path) != self._identity:
            raise changed(self.path)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Also after an error, which the change may have caused."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()

    def each(self, chunks: Iterable[T]) -> Iterator[T]:
        with self.checking():
            for chunk in chunks:
                self.check()
                yield chunk

    def matrix(self, matrix: Matrix) -> Matrix:
        if isinstance(matrix, Source):
            return Checked(matrix, self) if matrix.on_disk else matrix
        return Chunks(lambda spare: self.each(chunks_of(matrix, spare)))


class Checked(Source):
    def __init__(self, source: Source, stamp: Stamp) -> None:
        self.source, self.stamp = source, stamp
        self.shape, self.dtype, self.chunk_shape = source.shape, source.dtype, source.chunk_shape
        self.on_disk, self.nonzeros = source.on_disk, source.nonzeros

    def indptr(self, axis: int) -> Array | None:
        with self.stamp.checking():
            return self.source.indptr(axis)

    def read(self, rows: slice, columns: slice) -> Array:
        with self.stamp.checking():
            return self.source.read(rows, columns)
