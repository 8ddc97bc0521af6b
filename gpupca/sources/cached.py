"""Keep a matrix's blocks on the card as they first arrive, so that it crosses only once."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from gpupca._types import Array, T, is_sparse
from gpupca.backends.protocol import Backend, Feed, Work
from gpupca.backends.sparse import transposed
from gpupca.sources import tensors
from gpupca.sources.base import ROWS, Blocking, Source, Wrapper
from gpupca.sources.csr import SparseSource
from gpupca.sources.dense import ArraySource
from gpupca.sources.shards import stack


class Cached(Wrapper):
    """Another source, and no different from it until `keep_on` is called."""

    backend: Backend | None

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.feature_names = source.feature_names
        self.remote = source.remote
        self.release()

    @property
    def is_complete(self) -> bool:
        return bool(self._blocks)

    def keep_on(self, backend: Backend) -> None:
        self.backend = backend

    def release(self) -> None:
        self.backend = None
        self.on_disk, self.chunk_shape, self.conversion_bytes = (
            self.source.on_disk,
            self.source.chunk_shape,
            self.source.conversion_bytes,
        )
        self._feeder, self._axis = self.source, ROWS
        self._spans: list[slice] = []  # of the blocks, once all have arrived
        self._blocks: list[Source] = []

    def reorient(self, axis: int) -> Source:
        if self.backend is None:
            return self.source.reorient(axis)
        if not self._blocks:
            self._feeder = self.source.reorient(axis)
        return self

    def workers(self, device: str, repays: bool) -> Backend | None:
        return self.backend if self._blocks and device != "cpu" else self.source.workers(device, repays)

    def sample(self, count: int) -> list[Array]:
        return self._feeder.sample(count)

    def indptr(self, axis: int) -> Array | None:
        return self._feeder.indptr(axis)

    def spans(self, blocking: Blocking) -> list[slice]:
        """None of them joins two of the kept blocks, which would copy both."""
        if not self._blocks or blocking.axis != self._axis:
            return super().spans(blocking)
        return [
            slice(whole.start + part.start, whole.start + part.stop)
            for whole in self._spans
            for part in blocking.spans(whole.stop - whole.start)
        ]

    def read(self, rows: slice, columns: slice) -> Array:
        along, across = (rows, columns) if self._axis == ROWS else (columns, rows)
        first = bisect_right(self._spans, along.start, key=lambda span: span.stop)
        last = bisect_right(self._spans, along.stop - 1, key=lambda span: span.stop)
        blocks = self._blocks[first : last + 1]
        if len({block.device_id for block in blocks}) != 1:  # They have yet to arrive, or are on several cards.
            return self._feeder.read(rows, columns)
        pieces = []
        for span, block in zip(self._spans[first:], blocks, strict=False):
            part = slice(max(along.start - span.start, 0), min(along.stop, span.stop) - span.start)
            pieces.append(block.read(part, across))
        return stack(pieces) if self._axis == ROWS else transposed(stack(pieces))

    def fold(self, backend: Backend, blocking: Blocking, work: Work[T], merge: Callable[[T, T], T]) -> T:
        if self._blocks or backend is not self.backend:
            return super().fold(backend, blocking, work, merge)
        arrived: list[tuple[slice, Array]] = []

        def keeping(feed: Feed) -> Feed:
            for entry in feed:
                arrived.append(entry)
                yield entry

        result = super().fold(backend, blocking, lambda backend, feed: work(backend, keeping(feed)), merge)
        if sum(span.stop - span.start for span, _ in arrived) == self.shape[blocking.axis]:
            self._keep(blocking.axis, sorted(arrived, key=lambda entry: entry[0].start))
        return result

    def _keep(self, axis: int, arrived: list[tuple[slice, Array]]) -> None:
        """Blocks of columns are kept transposed, so that all are cut and joined by rows."""
        self._spans = [span for span, _ in arrived]
        self._blocks = [_source(block if axis == ROWS else transposed(block)) for _, block in arrived]
        self._feeder, self._axis = self.source, axis
        self.on_disk, self.conversion_bytes = False, 0
        across = self.shape[1 - axis] if self.nonzeros is not None else 1
        self.chunk_shape = (1, across) if axis == ROWS else (across, 1)


def _source(block: Any) -> Source:
    return (SparseSource if is_sparse(block) else ArraySource)(block, tensors.device_id(block))
