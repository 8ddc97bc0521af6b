"""Matrices made of other matrices, with no copy in memory."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gpupca._types import Array
from gpupca.sources.base import ROWS, Source, Stream
from gpupca.sources.csr import SparseSource
from gpupca.sources.dense import ArraySource
from gpupca.sources.shards import Shards, stack
from gpupca.sources.spill import Spool

Matrix: TypeAlias = Source | Stream
Positions: TypeAlias = np.ndarray[Any, np.dtype[np.intp]]
A = TypeVar("A")
B = TypeVar("B")

CHUNK_CELLS = 2**20
LITTLE = 2**21  # bytes for a reader to spare where the budget is not known and speed matters less


def chunk_cells(spare: float) -> int:
    """How many values to read at a time, so that four such chunks fit in `spare` bytes. 0 sets no bound."""
    return min(max(int(spare / 32), 2**12), CHUNK_CELLS) if spare else CHUNK_CELLS


class Chunks(Stream):
    """A stream that starts afresh each time it is iterated. `start` is told how many bytes it may use, or 0."""

    def __init__(self, start: Callable[[float], Iterator[Array]]) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Array]:
        return self.start(0)

    def for_pass(self, spare: float = 0) -> Iterator[Array]:
        """Decode the next chunks while this one is worked on."""
        chunks, pool = self.start(spare), ThreadPoolExecutor(1, thread_name_prefix="gpupca")
        try:
            ahead = deque(pool.submit(next, chunks, None) for _ in range(2))
            while (chunk := ahead.popleft().result()) is not None:
                ahead.append(pool.submit(next, chunks, None))
                yield chunk
        finally:
            pool.shutdown(cancel_futures=True)


class Transposed(Source):
    def __init__(self, source: Source) -> None:
        self.source = source
        self.shape, self.chunk_shape = source.shape[::-1], source.chunk_shape[::-1]
        self.dtype, self.on_disk, self.nonzeros = source.dtype, source.on_disk, source.nonzeros
        self.conversion_bytes = source.conversion_bytes

    def reorient(self, axis: int) -> Source:
        return Transposed(self.source.reorient(1 - axis))

    def indptr(self, axis: int) -> Array | None:
        return self.source.indptr(1 - axis)

    def read(self, rows: slice, columns: slice) -> Array:
        return self.source.read(columns, rows).T


class Picked(Source):
    """Some columns of a source, in any order."""

    def __init__(self, source: Source, positions: Positions) -> None:
        self.source, self.positions = source, positions
        self.shape = (source.shape[0], len(positions))
        iter_transform = bool((np.diff(positions) > 0).all())
        self.chunk_shape = (
            source.chunk_shape[0],
            min(source.chunk_shape[1], len(positions)) if iter_transform else len(positions),
        )
        self.dtype, self.on_disk, self.nonzeros = source.dtype, source.on_disk, source.nonzeros

    def indptr(self, axis: int) -> Array | None:
        """By rows, they count the columns that are left out too."""
        every = self.source.indptr(axis)
        return every if every is None or axis == ROWS else np.append(0, np.diff(every)[self.positions].cumsum())

    def read(self, rows: slice, columns: slice) -> Array:
        wanted = self.positions[columns]
        span = slice(int(wanted.min()), int(wanted.max()) + 1)
        # The columns between those wanted are read too, so take few rows at a time.
        step = max(chunk_cells(4 * LITTLE) // (span.stop - span.start), self.source.chunk_shape[ROWS])
        if self.nonzeros is not None or rows.stop - rows.start <= step:
            return self.source.read(rows, span)[:, wanted - span.start]
        parts = (slice(at, min(at + step, rows.stop)) for at in range(rows.start, rows.stop, step))
        return np.concatenate([self.read(part, columns) for part in parts])


class Flattened(Source):
    """A stack of images in an HDF5 or Zarr dataset, one image to a row."""

    def __init__(self, stack: Any) -> None:
        self.stack, self.dtype, self.on_disk = stack, stack.dtype, True
        self.line = math.prod(stack.shape[2:])
        self.shape = (stack.shape[0], stack.shape[1] * self.line)
        chunks = stack.chunks or (1, 1)
        self.chunk_shape = (chunks[0], chunks[1] * self.line)

    def read(self, rows: slice, columns: slice) -> Array:
        first, last = columns.start // self.line, -(-columns.stop // self.line)
        block = self.stack[rows, first:last].reshape(rows.stop - rows.start, (last - first) * self.line)
        return block[:, columns.start - first * self.line : columns.stop - first * self.line]


def stored_bytes(source: Source) -> int:
    itemsize = source.dtype.itemsize
    return math.prod(source.shape) * itemsize if source.nonzeros is None else source.nonzeros * (itemsize + 4)


def chunks_of(matrix: Matrix, spare: float = 0) -> Iterator[Array]:
    """The rows of either kind of matrix, in order."""
    if isinstance(matrix, Stream):
        yield from matrix.start(spare) if isinstance(matrix, Chunks) else matrix
        return
    n, d = matrix.shape
    step = max(chunk_cells(spare) // d, matrix.chunk_shape[ROWS] if matrix.chunk_shape[ROWS] < n else 1)
    for at in range(0, n, step):
        yield matrix.block(ROWS, slice(at, min(at + step, n)))


def pick(matrix: Matrix, positions: Positions) -> Matrix:
    if isinstance(matrix, SparseSource):
        return SparseSource(matrix.matrix[:, positions])
    if isinstance(matrix, Source):
        return Picked(matrix, positions)
    return Chunks(lambda spare: (chunk[:, positions] for chunk in chunks_of(matrix, spare)))


def settle(stream: Stream, shape: tuple[int, int]) -> Source:
    """Chunks with random access: in memory if few, or else on disk."""
    chunks = chunks_of(stream, LITTLE)
    return ArraySource(stack(list(chunks))) if math.prod(shape) <= CHUNK_CELLS // 2 else spill(chunks)


def spill(chunks: Iterable[Array]) -> Source:
    """The chunks in a temporary file, which goes when the source does."""
    return Shards(list(map(Spool().keep, chunks)))


def ahead(work: Callable[[A], B], items: Iterable[A], n_threads: int = 2) -> Iterator[B]:
    """`map`, on a few threads, with no more than `lanes` results waiting."""
    with ThreadPoolExecutor(n_threads) as pool:
        waiting: deque[Future[B]] = deque()
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > n_threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
