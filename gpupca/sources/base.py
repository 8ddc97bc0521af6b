"""A matrix that can be read in blocks, wherever it lives."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import add
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpupca._types import Array, DType, HostArray, T
from gpupca.backends.protocol import Backend, Blocks, Feed, Sink, Work

ROWS, COLUMNS = 0, 1
ALL = slice(None)
_SAMPLE_PIECES = 8
_MAX_OVERFILL = 1.25  # of a sparse block's non-zeros, over the average

Names: TypeAlias = Sequence[str] | None  # of the features, where they have any
Tiles = Iterator[tuple[slice, slice, Array]]  # rows, columns, stored block


def offset(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def overlaps(spans: Sequence[slice], wanted: slice) -> Iterator[tuple[int, slice]]:
    """For each of these consecutive spans that `wanted` reaches: its index, and the part wanted, from its start."""
    for index in range(bisect_right(spans, wanted.start, key=lambda span: span.stop), len(spans)):
        span = spans[index]
        if span.start >= wanted.stop:
            break
        if span.stop > span.start:
            yield index, slice(max(wanted.start - span.start, 0), min(wanted.stop, span.stop) - span.start)


def spans_of(lengths: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


class StorageInfo(NamedTuple):
    """What the planner needs to know of a source. `Source` describes the fields."""

    shape: tuple[int, int]
    itemsize: int
    nonzeros: int | None
    chunk_shape: tuple[int, int]
    on_disk: bool
    on_gpu: bool
    conversion_bytes: int
    remote: bool = False

    @property
    def n_values(self) -> int:
        return self.shape[0] * self.shape[1] if self.nonzeros is None else self.nonzeros

    @property
    def bytes(self) -> int:
        return self.n_values * (self.itemsize + 4 * (self.nonzeros is not None))

    @property
    def gpu_bytes(self) -> int:
        """Of a copy on a GPU, where sparse values are floats."""
        if self.nonzeros is None:
            return self.bytes
        return self.n_values * (8 if self.itemsize <= 2 else 12) + 4 * max(self.shape)

    def sides(self, axis: int) -> tuple[int, int]:
        """The length along this axis, and across it."""
        return self.shape[axis], self.shape[1 - axis]


@dataclass(frozen=True)
class Blocking:
    """How a pass divides a matrix: into blocks of `size` rows or columns, `n_threads` at a time."""

    axis: int
    size: int
    n_threads: int = 1
    tick: Callable[[int], object] | None = None  # told the length of each block that is read

    def spans(self, length: int) -> list[slice]:
        return [slice(start, min(start + self.size, length)) for start in range(0, length, self.size)]


@dataclass(frozen=True, eq=False)
class RowValues:
    """A value for each row from `start` on. A task on another machine is sent only those of its own rows."""

    values: Array
    start: int = 0
    _sent: dict[str, "RowValues"] = field(default_factory=dict)  # by device

    def __getitem__(self, rows: slice) -> Array:
        return self.values if rows.stop is None else self.values[rows.start - self.start : rows.stop - self.start]

    def only(self, rows: slice) -> "RowValues":
        return RowValues(self[rows], rows.start)

    def on(self, backend: Backend) -> "RowValues":
        if backend.name not in self._sent:
            self._sent[backend.name] = RowValues(backend.asarray(self.values), self.start)
        return self._sent[backend.name]


class Source(ABC):
    """Samples in rows, features in columns; readable any number of times, from several threads."""

    shape: tuple[int, int]
    dtype: DType
    feature_names: Names = None
    device_id: int | None = None  # of the GPU that holds it
    on_disk: bool = False
    remote: bool = False  # whether its passes run on Dask's workers
    nonzeros: int | None = None  # set when blocks are sparse matrices
    canonical: bool = True  # False for sparse blocks on a GPU that must be sorted before each use
    # The rows and columns that storage delivers together. Blocks that divide them read them again.
    chunk_shape: tuple[int, int] = (1, 1)
    conversion_bytes: int = 0  # memory that `reorient` takes for the other axis

    @property
    def storage(self) -> StorageInfo:
        placement = self.on_disk, self.device_id is not None, self.conversion_bytes, self.remote
        return StorageInfo(self.shape, self.dtype.itemsize, self.nonzeros, self.chunk_shape, *placement)

    @abstractmethod
    def read(self, rows: slice, columns: slice) -> Array:
        """That part of the matrix, in its stored dtype. Both slices have a start and a stop, and no step."""

    def reorient(self, axis: int) -> "Source":
        """The same matrix, made ready for repeated passes in blocks along `axis`."""
        return self

    def workers(self, device: str, repays: bool) -> Backend | None:
        """The backend that its passes must run on, if any. Dask's workers each use their own `device`.

        `repays` says whether the job is large enough for a GPU.
        """
        return None

    def block(self, axis: int, span: slice) -> Array:
        whole = slice(0, self.shape[1 - axis])
        return self.read(span, whole) if axis == ROWS else self.read(whole, span)

    def sample(self, count: int) -> list[Array]:
        """About `count` rows from across the matrix, in a few pieces."""
        n = self.shape[0]
        pieces = _SAMPLE_PIECES if n > count and self.chunk_shape[ROWS] * 256 <= n else 1
        starts = (i * n // pieces for i in range(pieces))
        return [self.block(ROWS, slice(at, min(at + max(count // pieces, 1), n))) for at in starts]

    def fold(self, backend: Backend, blocking: Blocking, work: Work[T], merge: Callable[[T, T], T]) -> T:
        return backend.fold(self.blocks(blocking), work, merge)

    def map(self, backend: Backend, blocking: Blocking, work: Work[Feed], out: Sink) -> None:
        backend.map(self.blocks(blocking), work, out)

    def indptr(self, axis: int) -> HostArray | None:
        """How many non-zeros come before each row or column, and in all, where that is at hand on the host."""
        return None

    def spans(self, blocking: Blocking) -> list[slice]:
        """A block is sized for rows of average length, so it ends early where sparse rows are much fuller."""
        length = self.shape[blocking.axis]
        indptr = self.indptr(blocking.axis)
        if indptr is None:
            return blocking.spans(length)
        max_nonzeros = _MAX_OVERFILL * int(indptr[-1] - indptr[0]) * blocking.size / max(length, 1)
        spans = []
        start = 0
        while start < length:
            nonzeros = indptr[start : start + blocking.size + 1] - indptr[start]
            stop = start + max(int(np.searchsorted(nonzeros, max_nonzeros, "right")) - 1, 1)
            spans.append(slice(start, stop))
            start = stop
        return spans

    def blocks(self, blocking: Blocking) -> Blocks:
        def read(span: slice) -> Array:
            block = self.block(blocking.axis, span)
            if blocking.tick:
                blocking.tick(span.stop - span.start)
            return block

        return Blocks(read, self.spans(blocking), blocking.n_threads)


@dataclass
class BlockReader:
    """Passes over a source on one device, counted."""

    source: Source
    backend: Backend
    blocking: Blocking
    n_passes: int = 0

    def begin_pass(self) -> Blocking:
        self.n_passes += 1
        return self.blocking

    def fold(self, work: Callable[[Backend, Tiles], T], merge: Callable[[T, T], T]) -> T:
        """For work that is the same on blocks of rows and of columns."""
        by_rows = self.blocking.axis == ROWS

        def on_tiles(backend: Backend, feed: Feed) -> T:
            return work(backend, ((span, ALL, raw) if by_rows else (ALL, span, raw) for span, raw in feed))

        return self.source.fold(self.backend, self.begin_pass(), on_tiles, merge)


def add_each(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(add, first, second))


class Wrapper(Source):
    """A source that reads through another, and is stored as that one is. A subclass overrides what differs."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.shape = source.shape
        self.dtype = source.dtype
        self.device_id = source.device_id
        self.on_disk = source.on_disk
        self.nonzeros = source.nonzeros
        self.canonical = source.canonical
        self.chunk_shape = source.chunk_shape


class Window(Wrapper):
    """Some consecutive rows of another source."""

    def __init__(self, source: Source, rows: slice) -> None:
        super().__init__(source)
        self._start = rows.start
        self.shape = (rows.stop - rows.start, source.shape[1])
        if (indptr := self.indptr(ROWS)) is not None:
            self.nonzeros = int(indptr[-1] - indptr[0])
        elif source.nonzeros is not None:
            self.nonzeros = source.nonzeros * self.shape[0] // source.shape[0]

    def indptr(self, axis: int) -> HostArray | None:
        indptr = self.source.indptr(ROWS) if axis == ROWS else None
        return None if indptr is None else indptr[self._start : self._start + self.shape[0] + 1]

    def read(self, rows: slice, columns: slice) -> Array:
        return self.source.read(offset(rows, self._start), columns)


class Stream:
    """Chunks of rows, dense or sparse, that come in order."""

    feature_names: Names = None
    rows: int | None = None  # where a file says how many it has

    def __init__(self, chunks: Iterable[Any]) -> None:
        self.chunks = chunks

    def __iter__(self) -> Iterator[Any]:
        return iter(self.chunks)

    def for_pass(self, spare: float = 0) -> Iterator[Any]:
        """A user's iterator may refill one array, or be tied to its thread, so it is never run ahead."""
        return iter(self)
