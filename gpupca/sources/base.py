"""A matrix that can be read in blocks, wherever it lives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpupca.backends.base import Array, Backend, Blocks, Feed, Sink, T, Work

ROWS, COLUMNS = 0, 1


@dataclass(frozen=True)
class Cut:
    """How a pass divides a matrix: into blocks of `size` rows or columns, `lanes` at a time."""

    axis: int
    size: int
    lanes: int = 1
    tick: Callable[[int], object] | None = None  # told the length of each block that is read

    def spans(self, length: int) -> list[slice]:
        return [slice(start, min(start + self.size, length)) for start in range(0, length, self.size)]


@dataclass(frozen=True, eq=False)
class PerRow:
    """A value for each row from `start` on. A task on another machine is sent only those of its own rows."""

    values: Array
    start: int = 0
    _sent: dict[str, "PerRow"] = field(default_factory=dict)  # by device

    def __getitem__(self, rows: slice) -> Array:
        return self.values if rows.stop is None else self.values[rows.start - self.start : rows.stop - self.start]

    def only(self, rows: slice) -> "PerRow":
        return PerRow(self[rows], rows.start)

    def on(self, backend: Backend) -> "PerRow":
        if backend.name not in self._sent:
            self._sent[backend.name] = PerRow(backend.asarray(self.values), self.start)
        return self._sent[backend.name]


class Source(ABC):
    """Samples in rows, features in columns; readable any number of times, from several threads."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    feature_names: Sequence[str] | None = None
    device: int | None = None  # the CUDA card that holds it
    on_disk: bool = False
    remote: bool = False  # whether its passes run on Dask's workers
    nonzeros: int | None = None  # set when blocks are sparse matrices
    canonical: bool = True  # False for sparse blocks on a card that must be sorted before each use
    # The rows and columns that storage delivers together: a cut across them reads them again.
    grain: tuple[int, int] = (1, 1)
    turn_bytes: int = 0  # memory that `along` takes to serve a cut across the grain

    @abstractmethod
    def read(self, rows: slice, columns: slice) -> Array:
        """That part of the matrix, in its stored dtype. Both slices have a start and a stop, and no step."""

    def along(self, axis: int) -> "Source":
        """The same matrix, made ready for repeated passes cut along `axis`."""
        return self

    def workers(self, device: str, repays: bool) -> Backend | None:
        """The backend that its passes must run on, if any. Dask's workers each use their own `device`.

        `repays` says whether the job is large enough for a card.
        """
        return None

    def block(self, axis: int, span: slice) -> Array:
        whole = slice(0, self.shape[1 - axis])
        return self.read(span, whole) if axis == ROWS else self.read(whole, span)

    def sample(self, count: int) -> list[Array]:
        """About `count` rows from across the matrix, in a few pieces."""
        n = self.shape[0]
        pieces = 8 if n > count and self.grain[ROWS] * 256 <= n else 1
        starts = (i * n // pieces for i in range(pieces))
        return [self.block(ROWS, slice(at, min(at + max(count // pieces, 1), n))) for at in starts]

    def fold(self, backend: Backend, cut: Cut, work: Work[T], merge: Callable[[T, T], T]) -> T:
        return backend.fold(self.blocks(cut), work, merge)

    def map(self, backend: Backend, cut: Cut, work: Work[Feed], out: Sink) -> None:
        backend.map(self.blocks(cut), work, out)

    def pointers(self, axis: int) -> Array | None:
        """How many non-zeros come before each row or column, and in all, where that is at hand on the host."""
        return None

    def spans(self, cut: Cut) -> list[slice]:
        """A cut is sized for rows of average length, so runs of much fuller ones are cut again."""
        length, pointers = self.shape[cut.axis], self.pointers(cut.axis)
        if pointers is None:
            return cut.spans(length)
        most, spans, start = 1.25 * int(pointers[-1] - pointers[0]) * cut.size / max(length, 1), [], 0
        while start < length:
            near = pointers[start : start + cut.size + 1]
            stop = start + max(int(np.searchsorted(near - near[0], most, "right")) - 1, 1)
            spans.append(slice(start, stop))
            start = stop
        return spans

    def blocks(self, cut: Cut) -> Blocks:
        def read(span: slice) -> Array:
            block = self.block(cut.axis, span)
            if cut.tick:
                cut.tick(span.stop - span.start)
            return block

        return Blocks(read, self.spans(cut), cut.lanes)


class Window(Source):
    """Some consecutive rows of another source."""

    def __init__(self, source: Source, rows: slice) -> None:
        self._source, self._start = source, rows.start
        self.shape, self.dtype = (rows.stop - rows.start, source.shape[1]), source.dtype
        self.device, self.on_disk, self.grain = source.device, source.on_disk, source.grain
        if source.nonzeros is not None:
            own = self.pointers(ROWS)
            self.nonzeros = source.nonzeros * self.shape[0] // source.shape[0] if own is None else int(own[-1] - own[0])

    def pointers(self, axis: int) -> Array | None:
        every = self._source.pointers(ROWS) if axis == ROWS else None
        return None if every is None else every[self._start : self._start + self.shape[0] + 1]

    def read(self, rows: slice, columns: slice) -> Array:
        return self._source.read(slice(self._start + rows.start, self._start + rows.stop), columns)


class Stream:
    """Chunks of rows, dense or sparse, that come in order."""

    feature_names: Sequence[str] | None = None
    rows: int | None = None  # where a file says how many it has

    def __init__(self, chunks: Iterable[Any]) -> None:
        self.chunks = chunks

    def __iter__(self) -> Iterator[Any]:
        return iter(self.chunks)

    def for_pass(self, spare: float = 0) -> Iterator[Any]:
        """A user's iterator may refill one array, or be tied to its thread, so it is never run ahead."""
        return iter(self)
