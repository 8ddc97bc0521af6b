"""Keep a matrix's blocks on the GPU as they first arrive, so that it crosses only once."""

from collections.abc import Callable

from gpupca._types import Array, HostArray, T
from gpupca.backends.protocol import Backend, Feed, Work
from gpupca.backends.sparse import transposed
from gpupca.sources.base import ROWS, Blocking, Source, Wrapper, offset, overlaps
from gpupca.sources.csr import array_source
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
        self.on_disk = self.source.on_disk
        self.chunk_shape = self.source.chunk_shape
        self.conversion_bytes = self.source.conversion_bytes
        self._feeder = self.source  # what the blocks are read from until they are kept
        self._axis = ROWS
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

    def indptr(self, axis: int) -> HostArray | None:
        return self._feeder.indptr(axis)

    def spans(self, blocking: Blocking) -> list[slice]:
        """None of them joins two of the kept blocks, which would copy both."""
        if not self._blocks or blocking.axis != self._axis:
            return super().spans(blocking)
        return [offset(part, kept.start) for kept in self._spans for part in blocking.spans(kept.stop - kept.start)]

    def read(self, rows: slice, columns: slice) -> Array:
        along, across = (rows, columns) if self._axis == ROWS else (columns, rows)
        parts = [(self._blocks[index], part) for index, part in overlaps(self._spans, along)]
        if len({block.device_id for block, _ in parts}) != 1:  # They have yet to arrive, or are on several GPUs.
            return self._feeder.read(rows, columns)
        pieces = [block.read(part, across) for block, part in parts]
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
        self._blocks = [array_source(block if axis == ROWS else transposed(block)) for _, block in arrived]
        self._feeder = self.source
        self._axis = axis
        self.on_disk = False
        self.conversion_bytes = 0
        across = self.shape[1 - axis] if self.nonzeros is not None else 1
        self.chunk_shape = (1, across) if axis == ROWS else (across, 1)
