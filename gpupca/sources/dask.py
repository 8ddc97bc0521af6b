"""A Dask array. Each band of whole rows or columns is folded where it lies, and only the results travel."""

import copy
import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, pairwise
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
from gpupca.backends.protocol import Backend, Blocks, Feed, Sink, Work
from gpupca.backends.results import moved
from gpupca.sources import dask_graphs
from gpupca.sources.base import ROWS, Blocking, RowValues, Source
from gpupca.sources.csr import dense
from gpupca.sources.dask_graphs import Key
from gpupca.sources.dask_workers import Workers, one_core, task_backend
from gpupca.sources.dense import check_matrix
from gpupca.sources.shards import stack


def chunk_bytes() -> int:
    return parse_bytes(dask.config.get("array.chunk-size"))


def in_bands(array: Any, axis: int, value_bytes: float, least: int = 1, most: float = math.inf) -> Any:
    """The array in chunks of whole rows or columns, `least` to `most` of them, that grow only up to Dask's limit."""
    longest, order = max(array.chunks[axis]), array.shape[1 - axis]
    chunks = {1 - axis: -1}
    if not math.isnan(array.shape[axis]) and longest:
        fitting = max(chunk_bytes() / value_bytes, longest * max(array.chunks[1 - axis])) // order
        if (size := max(int(min(max(longest, least), fitting, most)), 1)) != longest:
            chunks[axis] = size
    return array.rechunk(chunks, method="tasks")  # The other method takes only dense NumPy chunks.


class DaskSource(Source):
    """`open_chunk` makes a source of whatever a chunk is. It is called on the workers."""

    remote = True

    def __init__(self, array: Any, open_chunk: Callable[[Any], Source]) -> None:
        if array.ndim == 2 and math.isnan(array.size):
            array = array.copy().compute_chunk_sizes()
        self.shape, self.dtype = check_matrix(array.shape), array.dtype
        check_real(self.dtype)
        self._opener, self._card = _Opener(open_chunk, self.dtype), None
        self._adopt(_optimized(array))
        (n, d), (down, across) = self.shape, array.numblocks
        self.chunk_shape = (1 if across == 1 else n, 1 if down == 1 else d)  # A cut across the chunks needs a shuffle.
        if self.shape[0]:  # What an array says of its chunks' kind is often just the default.
            self._card, filled = self._ask_first(_describe)
            self.nonzeros = None if filled is None else max(math.ceil(filled * array.size), n)
            self._opener = _Opener(open_chunk, self.dtype, filled is not None)

    def _adopt(self, array: Any) -> None:
        self._graph, self._held = dict(array.__dask_graph__()), False
        self.array = da.Array(self._graph, array.name, array.chunks, meta=array._meta)
        self._turned: dict[int, DaskSource] = {}
        self._last: tuple[Key, Source] | None = None

    def _ask_first(self, question: Callable[[Source], T]) -> T:
        """Ask about the first chunk. It is then kept, so that no pass computes it again."""
        key = (self.array.name, *(next(at for at, size in enumerate(sizes) if size) for sizes in self.array.chunks))
        if not self._held:
            self._graph[key], self._held = Delayed(key, dict(self._graph)).persist().dask[key], True
            self.array = da.Array(self._graph, self.array.name, self.array.chunks, meta=self.array._meta)
        name = _new_name("look")
        return dask_graphs.compute(self._graph | {name: (partial(self._opener.ask, question), key)}, name)

    def workers(self, device: str, repays: bool) -> Backend:
        name = _new_name("probe")
        return dask_graphs.compute({name: (partial(Workers, device, repays, self._card, self.dtype),)}, name)

    def reorient(self, axis: int) -> "DaskSource":
        if axis not in self._turned:
            filled = 1 if self.nonzeros is None else 2 * self.nonzeros / self.array.size
            # A band shorter than it is wide would be smaller than the summary that is made of it.
            banded = in_bands(self.array, axis, filled * self.dtype.itemsize, least=self.shape[1 - axis])
            if banded.chunks == self.array.chunks:
                return self
            self._turned[axis] = turned = copy.copy(self)
            turned._adopt(banded)
        return self._turned[axis]

    def _bands(self, axis: int) -> dict[Key, slice]:
        edges = pairwise(accumulate(self.array.chunks[axis], initial=0))
        return {
            (self.array.name, *((at, 0) if axis == ROWS else (0, at))): slice(start, stop)
            for at, (start, stop) in enumerate(edges)
            if stop > start
        }

    def sample(self, count: int) -> list[Array]:
        return self.reorient(ROWS)._ask_first(partial(_sample, count))

    def read(self, rows: slice, columns: slice) -> Array:
        """Through the client, a band at a time. The last is kept, since reads tend to come in order."""
        source, pieces = self.reorient(ROWS), []
        for key, band in source._bands(ROWS).items():
            if band.start < rows.stop and rows.start < band.stop:
                if (last := source._last) is None or last[0] != key:
                    last = source._last = key, self._opener.open(dask_graphs.compute(source._graph, key))
                within = slice(max(rows.start - band.start, 0), min(rows.stop, band.stop) - band.start)
                pieces.append(self._opener.alike(CPU.asarray(last[1].read(within, columns))))
        return stack(pieces)

    def fold(self, backend: Backend, blocking: Blocking, work: Work[T], merge: Callable[[T, T], T]) -> T:
        graph, job, spans = self._tasks(backend, blocking, _fold_band, (work, merge))
        graph[f"{job}-merge"] = dask_graphs.pack(merge, False)[0]
        root = dask_graphs.add_tree(graph, _new_name("merge"), list(spans), _merge, f"{job}-merge")
        # Waiting on the bands' own results would bring them here, so progress waits on a task after each.
        done = {(f"{job}-done", at): key for at, key in enumerate(spans)} if blocking.tick else {}
        graph.update({marker: (bool, [key]) for marker, key in done.items()})
        results = {}

        def receive(key: Key, value: Any) -> None:
            results[key] = value
            if blocking.tick and key in done:
                blocking.tick(spans[done[key]].stop - spans[done[key]].start)

        dask_graphs.run(graph, [root, *done], receive)
        return results[root]

    def map(self, backend: Backend, blocking: Blocking, work: Work[Feed], out: Sink) -> None:
        graph, _, spans = self._tasks(backend, blocking, _map_band, work)

        def store(_: Key, pieces: _Pieces) -> None:
            while pieces.made:  # Emptied, since a local scheduler holds every result until the last is ready.
                span, piece = pieces.made.pop()
                out[span] = piece
                if blocking.tick:
                    blocking.tick(span.stop - span.start)

        dask_graphs.run(graph, list(spans), store)

    def _tasks(
        self, backend: Backend, blocking: Blocking, task: Any, job: Any
    ) -> tuple[dask_graphs.Graph, str, dict[Any, slice]]:
        """A graph with a task for each band, the key of what they share, and each task's span."""
        assert isinstance(backend, Workers)
        source, shared, name = self.reorient(blocking.axis), _new_name("job"), _new_name(task.__name__.strip("_"))
        graph, spans = dict(source._graph), {}
        graph[shared], per_row = dask_graphs.pack(job, blocking.axis == ROWS)
        for at, (chunk, span) in enumerate(source._bands(blocking.axis).items()):
            own = [values.only(span) for values in per_row]
            band = _Band(
                self._opener,
                backend.device,
                Blocking(blocking.axis, blocking.size),
                span,
                self.shape[1 - blocking.axis],
                own,
            )
            graph[name, at], spans[name, at] = (partial(task, band), shared, chunk), span
        return graph, shared, spans


def _optimized(array: Any) -> Any:
    """Dask's optimiser drops a persisted array's futures, without which its chunks' keys would pass for data."""
    given = (layer for layer in array.dask.layers.values() if layer.is_materialized())
    futures = {key: task for layer in given for key, task in layer.items() if isinstance(task, TaskRef)}
    (array,) = optimize(array)
    return da.Array(futures | dict(array.dask), array.name, array.chunks, meta=array._meta)


def _new_name(word: str) -> str:
    return f"gpupca_{word}-{uuid.uuid4().hex}"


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
    order: int
    per_row: Sequence[RowValues]

    def blocks(self, source: Source) -> Blocks:
        """The chunk's blocks, at their places in the whole matrix."""
        axis, start, length = self.blocking.axis, self.span.start, self.span.stop - self.span.start
        expected = (length, self.order) if axis == ROWS else (self.order, length)
        if source.shape != expected:
            raise ValueError(
                f"The Dask array's chunk at {'row' if axis == ROWS else 'column'} {start} has shape {source.shape}, "
                f"but the array says {expected}. Correct the chunks given to map_blocks or from_delayed."
            )
        source, count = source.reorient(axis), math.ceil(length / self.blocking.size)

        def read(span: slice) -> Array:
            return self.opener.alike(source.block(axis, slice(span.start - start, span.stop - start)))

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


def _fold_band(band: _Band, job: bytes, chunk: Any) -> Any:
    (work, merge), source = dask_graphs.unpack(job, band.per_row), band.opener.open(chunk)
    with task_backend(band.device, source.device_id) as backend:
        return moved(backend.fold(band.blocks(source), work, merge), backend.to_host)


def _map_band(band: _Band, job: bytes, chunk: Any) -> _Pieces:
    pieces, source = _Pieces(), band.opener.open(chunk)
    with task_backend(band.device, source.device_id) as backend:
        backend.map(band.blocks(source), dask_graphs.unpack(job, band.per_row), pieces)
    return pieces


def _merge(merge: bytes, results: list[T]) -> T:
    with one_core():
        return reduce(dask_graphs.unpack(merge), results)


def _describe(chunk: Source) -> tuple[int | None, float | None]:
    """Its card, and how full it is if it is sparse."""
    return chunk.device_id, None if chunk.nonzeros is None else chunk.nonzeros / math.prod(chunk.shape)


def _sample(count: int, chunk: Source) -> list[Array]:
    return [CPU.asarray(piece) for piece in chunk.sample(count)]
