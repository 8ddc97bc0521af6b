"""Fit rows that come in chunks: exactly, in one pass, within the memory budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from gpupca._types import Array, HostArray
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import Backend
from gpupca.errors import BadValue
from gpupca.fit.run import fit_source
from gpupca.fit.statistics import ScatterStatistics
from gpupca.fit.update import update
from gpupca.inputs.opening import chunks, open_matrix, open_source, row_weights, scanned
from gpupca.model import Model
from gpupca.model.selection import reduced
from gpupca.options import Options
from gpupca.preprocess.validation import first_bad_value
from gpupca.progress import progress_bar
from gpupca.sources import tensors
from gpupca.sources.base import ROWS, Blocking, Source, Stream, Window
from gpupca.sources.shards import Shards, stack
from gpupca.sources.spill import Spool

_BATCH_BYTES = 2**22
_GPU_BATCH_BYTES = 2**26  # A GPU multiplies less in the time that it takes to launch the work.
_KEPT_BATCH_BYTES = 2**24
_MAX_BATCH_BYTES = 2**28
_ROWS_PER_FEATURE = 16  # in a batch, so that the work on d x d matrices costs little beside the products
_MAX_PENDING = 4096  # chunks
_STATISTICS_BYTES = 256  # of memory for each entry of the scatter matrix, to update and to solve it

Weights = HostArray | None


@dataclass(frozen=True, eq=False)
class IncrementalFit:
    """The rows seen so far. `add` returns a new one, so a failure leaves the old one whole.

    Small chunks wait in `pending` until they make a batch. A batch goes into the d x d `statistics`; or, where there is
    no room for those or the fit needs the rows again, into `kept`, in memory at first and then on disk.
    """

    options: Options
    keeps_rows: bool = False
    mergeable: bool = False  # whether it may be merged, for which it uses less of the tolerance
    n_rows: int = 0
    n_features: int = 0
    names: tuple[str, ...] | None = None
    memory: float = 0
    weighted: bool = False
    seconds: float = 0.0
    statistics: ScatterStatistics | None = None
    pending: tuple[tuple[Array, Weights], ...] = ()
    pending_rows: int = 0
    kept: tuple[tuple[Source, Weights], ...] = ()
    kept_bytes: int = 0
    spool: Spool | None = None

    def to_data(self) -> dict[str, Any]:
        """Plain values and host arrays, for a pickle. It holds no rows that statistics can stand for."""
        state = self._flushed() if self.pending and not self.keeps_rows else self
        return vars(state) | {
            "options": vars(state.options),
            "statistics": state.statistics and state.statistics.to_data(),
            "pending": [(CPU.asarray(block), weights) for block, weights in state.pending],
            "kept": [(_host_rows(source), weights) for source, weights in state.kept],
            "spool": None,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "IncrementalFit":
        objects: dict[str, Any] = {
            "options": Options(**data["options"]),
            "statistics": data["statistics"] and ScatterStatistics.from_data(data["statistics"]),
            "pending": tuple(data["pending"]),
            "kept": tuple((open_source(rows), weights) for rows, weights in data["kept"]),
        }
        return cls(**data | objects)

    def add(self, data: Any, weights: Any = None) -> "IncrementalFit":
        started = perf_counter()
        state = self
        matrix = open_matrix(scanned(data, self.options.budget), self.names)
        weights = row_weights(weights, None if isinstance(matrix, Stream) else matrix.shape[0])
        with devices.Job(data), progress_bar(self.options, "fit", None) as progress:
            for chunk in chunks(matrix, self.names, (self.memory or self.options.budget()) / 4):
                start = state.n_rows - self.n_rows
                stop = start + chunk.shape[0]
                if weights is not None and len(weights) < stop:
                    row_weights(weights, stop)  # This raises.
                state = state._with_columns_of(chunk, chunk.feature_names or matrix.feature_names)
                state = state._add(chunk, None if weights is None else weights[start:stop])
                if progress:
                    progress.expect(matrix, chunk)
                    progress.advance(chunk.storage.bytes)
        row_weights(weights, state.n_rows - self.n_rows)
        seconds = self.seconds + perf_counter() - started
        return replace(state, weighted=self.weighted or weights is not None, seconds=seconds)

    def merge(self, other: "IncrementalFit") -> "IncrementalFit":
        """With the rows of another, which has the same options and columns. Rows that it still holds are added anew."""
        if not other.n_features:
            return self
        if not self.n_features or (self.keeps_rows and other.statistics):
            return replace(other, options=self.options).merge(self)
        if self.n_features != other.n_features or (self.names and other.names and self.names != other.names):
            raise ValueError(
                f"One part has {self.n_features} features and another {other.n_features}, but to be merged they need "
                "the same columns, with the same names in the same order."
            )
        state = replace(self, options=replace(self.options, progress=False), names=self.names or other.names)
        if other.statistics:
            merged = self.statistics.merge(other.statistics) if self.statistics else other.statistics
            state = replace(state, statistics=merged)
        for part, weights in (*other.kept, *other.pending):
            state = state.add(part, weights)
        return replace(
            state,
            options=self.options,
            weighted=self.weighted or other.weighted,
            n_rows=self.n_rows + other.n_rows,
            seconds=state.seconds + other.seconds,
        )

    def source(self) -> tuple[Source, Weights]:
        """All the rows and their weights, if there are no statistics."""
        parts = (*self.kept, self._batch()) if self.pending else self.kept
        sources = [source for source, _ in parts] or [open_source(np.zeros((0, self.n_features or 1)))]
        if len({source.device_id for source in sources}) > 1:
            sources = [source if source.device_id is None else open_source(_host_rows(source)) for source in sources]
        shards = Shards(sources)
        shards.feature_names = self.names
        return shards, _joined_weights(parts)

    def model(self, rows: Source | None = None) -> Model:
        """`rows` stands in for `source()`."""
        started = perf_counter()
        options = self._inner_options()
        statistics = self.statistics
        if statistics and self.pending:
            statistics = update(statistics, *self._batch(), options)
        if statistics:
            model = statistics.model(options, self.names)
        else:
            source, weights = self.source()
            model = fit_source(rows or source, replace(options, progress=options.progress and source.on_disk), weights)
        report = replace(model.report, seconds=self.seconds + perf_counter() - started)
        model = replace(model, report=report)
        return reduced(model, "mle") if options.n_components == "mle" else model

    def batch_rows(self, chunk: Source) -> int:
        row_bytes = chunk.storage.bytes / chunk.shape[0] + 8  # with its weight
        most = min(self._room(chunk) / 8, _MAX_BATCH_BYTES) / row_bytes
        if self.keeps_rows:
            return max(int(min(_KEPT_BATCH_BYTES / row_bytes, most)), 1)
        least_bytes = _BATCH_BYTES if self._holder(chunk) is CPU else _GPU_BATCH_BYTES
        enough = max(least_bytes / row_bytes, _ROWS_PER_FEATURE * self.n_features)
        return int(max(min(enough, most), self.n_features))

    def _with_columns_of(self, chunk: Source, names: Sequence[str] | None) -> "IncrementalFit":
        """The first chunk settles the columns, and whether the rows are kept. Later ones must agree."""
        d = chunk.shape[1]
        names = None if names is None else tuple(names)
        if not self.n_features:
            options = self.options
            options.preprocessing(chunk.dtype, d)  # This checks the divisors.
            memory = options.budget()
            takes_one_pass = options.solver in ("auto", "covariance_eigh", "full") and options.missing != "mean"
            has_room = _STATISTICS_BYTES * d**2 <= memory and d <= CPU.largest_order
            keeps_rows = self.keeps_rows or not (takes_one_pass and has_room)
            return replace(self, n_features=d, names=names, memory=memory, keeps_rows=keeps_rows)
        if d != self.n_features:
            raise ValueError(
                f"The chunk at row {self.n_rows} has {d} features, but the chunks before it have {self.n_features}. "
                "Give every chunk the same columns."
            )
        if names and self.names and names != self.names:
            raise ValueError(
                f"The chunk at row {self.n_rows} does not have the first chunk's column names, in their order. "
                "Give every chunk the same columns."
            )
        return self

    def _holder(self, chunk: Source) -> Backend:
        """Rows on a GPU stay there, unless they are to be fitted on the CPU."""
        backend = devices.choose(self.options.device, chunk.device_id, False)
        return CPU if backend is CPU else devices.backend_of(chunk.device_id)

    def _room(self, chunk: Source) -> float:
        holder = self._holder(chunk)
        return self.memory if holder is CPU else min(self.memory, self.options.budget(holder))

    def _add(self, chunk: Source, weights: Weights) -> "IncrementalFit":
        n = chunk.shape[0]
        if not n:
            return self
        state = self
        batch = self.batch_rows(chunk)
        try:
            if n >= batch and not self.keeps_rows:
                statistics = update(self.statistics, chunk, weights, self._inner_options(), self.mergeable)
                return replace(self, n_rows=self.n_rows + n, statistics=statistics)
            for span in chunk.spans(Blocking(ROWS, batch)):
                state = state._with_pending(Window(chunk, span), None if weights is None else weights[span])
                is_crowded = len(state.pending) >= _MAX_PENDING and state.pending_rows >= self.n_features
                if state.pending_rows >= batch or is_crowded or (self.keeps_rows and n > batch):
                    state = state._flushed()
        except BadValue as bad:
            raise BadValue(bad.value, state.n_rows + bad.row, bad.column) from None
        return state

    def _with_pending(self, chunk: Source, weights: Weights) -> "IncrementalFit":
        """It is copied, since a generator may refill its array, and checked now, while the call can still be undone."""
        holder = self._holder(chunk)
        n = chunk.shape[0]
        with devices.backend_of(chunk.device_id).active():
            block = holder.asarray(chunk.block(ROWS, slice(0, n)).copy())
            place = first_bad_value(holder, block, self.options.missing != "raise")
        if place:
            row, column, value = place
            raise BadValue(value, row, column)
        pending = (*self.pending, (block, None if weights is None else weights.copy()))
        return replace(self, n_rows=self.n_rows + n, pending=pending, pending_rows=self.pending_rows + n)

    def _batch(self) -> tuple[Source, Weights]:
        backend = devices.backend_of(tensors.device_id(self.pending[0][0]))
        with backend.active():
            batch = stack([backend.asarray(block) for block, _ in self.pending])
        return open_source(batch), _joined_weights(self.pending)

    def _flushed(self) -> "IncrementalFit":
        source, weights = self._batch()
        state = replace(self, pending=(), pending_rows=0)
        if not self.keeps_rows:
            return replace(
                state, statistics=update(self.statistics, source, weights, self._inner_options(), self.mergeable)
            )
        spool = self.spool
        kept_bytes = self.kept_bytes + source.storage.bytes
        if kept_bytes > self.memory / 4:
            spool = spool or Spool()
            source = spool.keep(_host_rows(source))
        elif source.device_id is not None and kept_bytes > self._room(source) / 4:
            source = open_source(_host_rows(source))
        return replace(state, kept=(*self.kept, (source, weights)), kept_bytes=kept_bytes, spool=spool)

    def _inner_options(self) -> Options:
        """Half the memory is for what this holds."""
        return replace(self.options, memory_fraction=0.5)


def _host_rows(source: Source) -> Array:
    return CPU.asarray(source.block(ROWS, slice(0, source.shape[0])))


def _joined_weights(parts: Sequence[tuple[Any, Weights]]) -> Weights:
    if all(weights is None for _, weights in parts):
        return None
    return np.concatenate([np.ones(part.shape[0]) if weights is None else weights for part, weights in parts])
