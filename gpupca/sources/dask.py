"""A Dask array. Each band of whole rows or columns is folded where it lies, and only the results travel."""

import copy
import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import optimize
from dask.delayed import Delayed
from dask.task_spec import TaskRef
from dask.utils import parse_bytes

from gpupca._types import Array, DType, T, check_real, is_sparse
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.multi_gpu import moved
from gpupca.backends.protocol import Backend, Blocks, Feed, Sink, Work
from gpupca.sources import dask_workers
from gpupca.sources.base import ROWS, Blocking, RowValues, Source, offset, overlaps, spans_of
from gpupca.sources.csr import dense
from gpupca.sources.dask_workers import Graph, Key, Workers, one_core, task_backend
from gpupca.sources.dense import check_matrix
from gpupca.sources.shards import stack


def chunk_bytes() -> int:
    return parse_bytes(dask.config.get("array.chunk-size"))


def in_bands(array: Any, axis: int, value_bytes: float, least: int = 1, most: float = math.inf) -> Any:
    """The array in chunks of whole rows or columns, `least` to `most` of them, that grow only up to Dask's limit."""
    longest = max(array.chunks[axis])
    chunks = {1 - axis: -1}
    if not math.isnan(array.shape[axis]) and longest:
        fitting = max(chunk_bytes() / value_bytes, longest * max(array.chunks[1 - axis])) // array.shape[1 - axis]
        if (size := max(int(min(max(longest, least), fitting, most)), 1)) != longest:
            chunks[axis] = size
    return array.rechunk(chunks, method="tasks")  # The other method takes only dense NumPy chunks.


class DaskSource(Source):
    """`open_chunk` makes a source of whatever a chunk is. It is called on the workers."""

    remote = True

    def __init__(self, array: Any, open_chunk: Callable[[Any], Source]) -> None:
        if array.ndim == 2 and math.isnan(array.size):
            array = array.copy().compute_chunk_sizes()
        self.shape = check_matrix(array.shape)
        self.dtype = array.dtype
        check_real(self.dtype)
        self._opener = _Opener(open_chunk, self.dtype)
        self._chunk_device_id = None
        self._adopt(_optimized(array))
        n, d = self.shape
        down, across = array.numblocks
        self.chunk_shape = (1 if across == 1 else n, 1 if down == 1 else d)  # Bands across chunks need a shuffle.
        if n:  # What an array says of its chunks' kind is often just the default.
            self._chunk_device_id, density = self._ask_first(_describe)
            self.nonzeros = None if density is None else max(math.ceil(density * array.size), n)
            self._opener = _Opener(open_chunk, self.dtype, density is not None)

    def _adopt(self, array: Any) -> None:
        self._graph = dict(array.__dask_graph__())
        self._holds_first_chunk = False
        self.array = da.Array(self._graph, array.name, array.chunks, meta=array._meta)
        self._rechunked: dict[int, DaskSource] = {}
        self._last: tuple[Key, Source] | None = None

    def _ask_first(self, question: Callable[[Source], T]) -> T:
        """Ask about the first chunk. It is then kept, so that no pass computes it again."""
        key = (self.array.name, *(next(at for at, size in enumerate(sizes) if size) for sizes in self.array.chunks))
        if not self._holds_first_chunk:
            self._graph[key] = Delayed(key, dict(self._graph)).persist().dask[key]
            self._holds_first_chunk = True
            self.array = da.Array(self._graph, self.array.name, self.array.chunks, meta=self.array._meta)
        return _call("look", self._graph, partial(self._opener.ask, question), key)

    def workers(self, device: str, repays: bool) -> Backend:
        return _call("probe", {}, partial(Workers, device, repays, self._chunk_device_id, self.dtype))

    def reorient(self, axis: int) -> "DaskSource":
        if axis not in self._rechunked:
            words = 1 if self.nonzeros is None else 2 * self.nonzeros / self.array.size  # per entry, with indices
            # A band shorter than it is wide would be smaller than the summary that is made of it.
            banded = in_bands(self.array, axis, words * self.dtype.itemsize, least=self.shape[1 - axis])
            if banded.chunks == self.array.chunks:
                return self
            self._rechunked[axis] = rechunked = copy.copy(self)
            rechunked._adopt(banded)
        return self._rechunked[axis]

    def _chunk_key(self, axis: int, index: int) -> Key:
        return (self.array.name, index, 0) if axis == ROWS else (self.array.name, 0, index)

    def sample(self, count: int) -> list[Array]:
        return self.reorient(ROWS)._ask_first(partial(_sample, count))

    def read(self, rows: slice, columns: slice) -> Array:
        """Through the client, a band at a time. The last is kept, since reads tend to come in order."""
        source = self.reorient(ROWS)
        pieces = []
        for index, part in overlaps(spans_of(source.array.chunks[ROWS]), rows):
            key = source._chunk_key(ROWS, index)
            if (last := source._last) is None or last[0] != key:
                last = source._last = key, self._opener.open(dask_workers.compute(source._graph, key))
            pieces.append(self._opener.alike(CPU.asarray(last[1].read(part, columns))))
        return stack(pieces)

    def fold(self, backend: Backend, blocking: Blocking, work: Work[T], merge: Callable[[T, T], T]) -> T:
        graph, job, spans = self._tasks(backend, blocking, _Band.fold, (work, merge))
        graph[f"{job}-merge"] = dask_workers.pack(merge, False)[0]
        root = dask_workers.add_tree(graph, _new_name("merge"), list(spans), _merge, f"{job}-merge")
        # Waiting on the bands' own results would bring them here, so progress waits on a task after each.
        done = {(f"{job}-done", at): key for at, key in enumerate(spans)} if blocking.tick else {}
        graph.update({marker: (bool, [key]) for marker, key in done.items()})
        results = {}

        def receive(key: Key, value: Any) -> None:
            results[key] = value
            if blocking.tick and key in done:
                blocking.tick(spans[done[key]].stop - spans[done[key]].start)

        dask_workers.run(graph, [root, *done], receive)
        return results[root]

    def map(self, backend: Backend, blocking: Blocking, work: Work[Feed], out: Sink) -> None:
        graph, _, spans = self._tasks(backend, blocking, _Band.map, work)

        def store(_: Key, pieces: _Pieces) -> None:
            while pieces.made:  # Emptied, since a local scheduler holds every result until the last is ready.
                span, piece = pieces.made.pop()
                out[span] = piece
                if blocking.tick:
                    blocking.tick(span.stop - span.start)

        dask_workers.run(graph, list(spans), store)

    def _tasks(
        self, backend: Backend, blocking: Blocking, task: Callable[..., object], job: object
    ) -> tuple[Graph, str, dict[Key, slice]]:
        """A graph with a task for each band, the key of what they share, and each task's span."""
        assert isinstance(backend, Workers)
        axis = blocking.axis
        source = self.reorient(axis)
        shared = _new_name("job")
        name = _new_name(f"{task.__name__}_band")
        graph = dict(source._graph)
        graph[shared], per_row = dask_workers.pack(job, axis == ROWS)
        bands = enumerate(spans_of(source.array.chunks[axis]))
        spans = {(name, at): span for at, span in bands if span.stop > span.start}
        for (_, at), span in spans.items():
            own = [values.only(span) for values in per_row]
            band = _Band(self._opener, backend.device, Blocking(axis, blocking.size), span, self.shape[1 - axis], own)
            graph[name, at] = (partial(task, band), shared, source._chunk_key(axis, at))
        return graph, shared, spans


def _optimized(array: Any) -> Any:
    """Dask's optimiser drops a persisted array's futures, without which its chunks' keys would pass for data."""
    given = (layer for layer in array.dask.layers.values() if layer.is_materialized())
    futures = {key: task for layer in given for key, task in layer.items() if isinstance(task, TaskRef)}
    (array,) = optimize(array)
    return da.Array(futures | dict(array.dask), array.name, array.chunks, meta=array._meta)


def _new_name(word: str) -> str:
    return f"gpupca_{word}-{uuid.uuid4().hex}"


def _call(word: str, graph: Graph, function: Callable[..., T], *keys: Key) -> T:
    """Call the function on a worker, with the values of these keys."""
    name = _new_name(word)
    return dask_workers.compute(graph | {name: (function, *keys)}, name)


@dataclass(frozen=True)
class _Opener:
    open_chunk: Callable[[Any], Source]
    dtype: DType
    sparse: bool = False

    def open(self, chunk: Any) -> Source:
        source = self.open_chunk(chunk)
        if not np.can_cast(source.dtype, self.dtype):
            raise ValueError(
                f"The Dask array says that it holds {self.dtype}, but a chunk of it holds {source.dtype}. "
                "Correct the dtype given to map_blocks or from_delayed."
            )
        return source

    def ask(self, question: Callable[[Source], T], chunk: Any) -> T:
        source = self.open(chunk)
        with devices.backend_of(source.device_id).active():
            return question(source)

    def alike(self, block: Array) -> Array:
        """Every block is of the first chunk's kind, for which the plan was made."""
        if not self.sparse:
            return dense(block)
        if is_sparse(block):
            return block
        from scipy.sparse import csr_array

        return csr_array(CPU.asarray(block))


@dataclass(frozen=True)
class _Band:
    """All that a task knows beside the shared job and its chunk."""

    opener: _Opener
    device: str
    blocking: Blocking
    span: slice
    width: int  # across the band
    per_row: Sequence[RowValues]

    def fold(self, job: bytes, chunk: Any) -> Any:
        work, merge = dask_workers.unpack(job, self.per_row)
        source = self.opener.open(chunk)
        with task_backend(self.device, source.device_id) as backend:
            return moved(backend.fold(self._blocks(source), work, merge), backend.to_host)

    def map(self, job: bytes, chunk: Any) -> "_Pieces":
        pieces = _Pieces()
        source = self.opener.open(chunk)
        with task_backend(self.device, source.device_id) as backend:
            backend.map(self._blocks(source), dask_workers.unpack(job, self.per_row), pieces)
        return pieces

    def _blocks(self, source: Source) -> Blocks:
        """The chunk's blocks, at their places in the whole matrix."""
        axis = self.blocking.axis
        start = self.span.start
        length = self.span.stop - start
        expected = (length, self.width) if axis == ROWS else (self.width, length)
        if source.shape != expected:
            raise ValueError(
                f"The Dask array's chunk at {'row' if axis == ROWS else 'column'} {start} has shape {source.shape}, "
                f"but the array says {expected}. Correct the chunks given to map_blocks or from_delayed."
            )
        source = source.reorient(axis)
        count = math.ceil(length / self.blocking.size)

        def read(span: slice) -> Array:
            return self.opener.alike(source.block(axis, offset(span, -start)))

        edges = (start + at * length // count for at in range(count + 1))
        return Blocks(read, [slice(*ends) for ends in pairwise(edges)], 1)


class _Pieces:
    def __init__(self) -> None:
        self.made: list[tuple[slice, Array]] = []

    def __setitem__(self, span: slice, piece: Array) -> None:
        self.made.append((span, piece))

    def __sizeof__(self) -> int:
        """So that a worker knows when to spill."""
        return sum(piece.nbytes for _, piece in self.made)


def _merge(merge: bytes, results: list[T]) -> T:
    with one_core():
        return reduce(dask_workers.unpack(merge), results)


def _describe(chunk: Source) -> tuple[int | None, float | None]:
    """Its GPU, and its density if it is sparse."""
    return chunk.device_id, None if chunk.nonzeros is None else chunk.nonzeros / math.prod(chunk.shape)


def _sample(count: int, chunk: Source) -> list[Array]:
    return [CPU.asarray(piece) for piece in chunk.sample(count)]
