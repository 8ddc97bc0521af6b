"""Matrices made of other matrices, with no copy in memory, and the check that their files have not changed."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from stat import S_ISDIR
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gpupca._types import Array, HostArray, T
from gpupca.io.errors import ReadError
from gpupca.sources.base import ROWS, Blocking, Source, Stream, Wrapper, offset
from gpupca.sources.csr import SparseSource
from gpupca.sources.dense import ArraySource
from gpupca.sources.shards import Shards, stack
from gpupca.sources.spill import Spool

Matrix: TypeAlias = Source | Stream
Positions: TypeAlias = np.ndarray[Any, np.dtype[np.intp]]
S = TypeVar("S")

CHUNK_CELLS = 2**20
_MIN_CHUNK_CELLS = 2**12
_N_AHEAD = 2  # results that wait for their consumer
SMALL_BUFFER = 2**21  # bytes for a reader to spare where the budget is not known and speed matters less


def chunk_cells(spare: float) -> int:
    """How many values to read at a time, so that four chunks of float64 fit in `spare` bytes. 0 sets no bound."""
    return min(max(int(spare / (4 * 8)), _MIN_CHUNK_CELLS), CHUNK_CELLS) if spare else CHUNK_CELLS


class Chunks(Stream):
    """A stream that starts afresh each time it is iterated. `start` is told how many bytes it may use, or 0."""

    def __init__(self, start: Callable[[float], Iterator[Array]]) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Array]:
        return self.start(0)

    def for_pass(self, spare: float = 0) -> Iterator[Array]:
        """Decode the next chunks while this one is worked on."""
        chunks = self.start(spare)
        with closing(map_ahead(lambda _: next(chunks, None), itertools.count(), n_threads=1)) as decoded:
            yield from itertools.takewhile(lambda chunk: chunk is not None, decoded)


class Transposed(Wrapper):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.shape = source.shape[::-1]
        self.chunk_shape = source.chunk_shape[::-1]
        self.conversion_bytes = source.conversion_bytes

    def reorient(self, axis: int) -> Source:
        return Transposed(self.source.reorient(1 - axis))

    def indptr(self, axis: int) -> HostArray | None:
        return self.source.indptr(1 - axis)

    def read(self, rows: slice, columns: slice) -> Array:
        return self.source.read(columns, rows).T


class ColumnSubset(Wrapper):
    """Some columns of a source, in any order."""

    def __init__(self, source: Source, positions: Positions) -> None:
        super().__init__(source)
        self.positions = positions
        self.shape = (source.shape[0], len(positions))
        in_order = (np.diff(positions) > 0).all()
        chunk_width = min(source.chunk_shape[1], len(positions)) if in_order else len(positions)
        self.chunk_shape = (source.chunk_shape[0], chunk_width)

    def indptr(self, axis: int) -> HostArray | None:
        """By rows, it counts the columns that are left out too."""
        every = self.source.indptr(axis)
        return every if every is None or axis == ROWS else np.append(0, np.diff(every)[self.positions].cumsum())

    def read(self, rows: slice, columns: slice) -> Array:
        wanted = self.positions[columns]
        span = slice(int(wanted.min()), int(wanted.max()) + 1)
        # The columns between those wanted are read too, so take few rows at a time.
        step = max(chunk_cells(4 * SMALL_BUFFER) // (span.stop - span.start), self.source.chunk_shape[ROWS])
        if self.nonzeros is not None or rows.stop - rows.start <= step:
            return self.source.read(rows, span)[:, wanted - span.start]
        parts = (slice(at, min(at + step, rows.stop)) for at in range(rows.start, rows.stop, step))
        return np.concatenate([self.read(part, columns) for part in parts])


class Flattened(Source):
    """A stack of images in an HDF5 or Zarr dataset, one image to a row."""

    on_disk = True

    def __init__(self, stack: Array) -> None:
        self.stack = stack
        self.dtype = stack.dtype
        self._line = math.prod(stack.shape[2:])  # values in one line of an image
        self.shape = (stack.shape[0], stack.shape[1] * self._line)
        chunks = stack.chunks or (1, 1)
        self.chunk_shape = (chunks[0], chunks[1] * self._line)

    def read(self, rows: slice, columns: slice) -> Array:
        first = columns.start // self._line
        stop = -(-columns.stop // self._line)
        block = self.stack[rows, first:stop].reshape(rows.stop - rows.start, (stop - first) * self._line)
        return block[:, offset(columns, -first * self._line)]


def chunks_of(matrix: Matrix, spare: float = 0) -> Iterator[Array]:
    """The rows of either kind of matrix, in order."""
    if isinstance(matrix, Stream):
        yield from matrix.start(spare) if isinstance(matrix, Chunks) else matrix
        return
    n, d = matrix.shape
    step = max(chunk_cells(spare) // d, matrix.chunk_shape[ROWS] if matrix.chunk_shape[ROWS] < n else 1)
    yield from (matrix.block(ROWS, span) for span in Blocking(ROWS, step).spans(n))


def pick(matrix: Matrix, positions: Positions) -> Matrix:
    if isinstance(matrix, SparseSource):
        return SparseSource(matrix.matrix[:, positions])
    if isinstance(matrix, Source):
        return ColumnSubset(matrix, positions)
    return Chunks(lambda spare: (chunk[:, positions] for chunk in chunks_of(matrix, spare)))


def materialise(stream: Stream, shape: tuple[int, int]) -> Source:
    """Chunks with random access: in memory if few, or else on disk."""
    chunks = chunks_of(stream, SMALL_BUFFER)
    return ArraySource(stack(list(chunks))) if math.prod(shape) <= CHUNK_CELLS // 2 else spill(chunks)


def spill(chunks: Iterable[Array]) -> Source:
    """The chunks in a temporary file, which goes when the source does."""
    return Shards(list(map(Spool().keep, chunks)))


def map_ahead(work: Callable[[S], T], items: Iterable[S], n_threads: int = 2) -> Generator[T]:
    """`map`, on other threads, a few items in front of the consumer."""
    pool = ThreadPoolExecutor(n_threads, thread_name_prefix="gpupca")
    waiting: deque[Future[T]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > _N_AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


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
    """Files are opened again for each block, so each read is followed by a check that the file is the same."""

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


class Checked(Wrapper):
    def __init__(self, source: Source, stamp: Stamp) -> None:
        super().__init__(source)
        self.stamp = stamp

    def indptr(self, axis: int) -> HostArray | None:
        with self.stamp.checking():
            return self.source.indptr(axis)

    def read(self, rows: slice, columns: slice) -> Array:
        with self.stamp.checking():
            return self.source.read(rows, columns)
