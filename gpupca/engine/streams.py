"""Fit rows that come in chunks: exactly, in one pass, within the memory budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from gpupca import backends
from gpupca.backends import jobs
from gpupca.backends.base import Array, Backend
from gpupca.backends.cpu import CPU
from gpupca.engine.digest import Digest, absorb
from gpupca.engine.files import scanned
from gpupca.engine.inputs import open_matrix, open_source, row_weights
from gpupca.engine.ladder import fit_source
from gpupca.engine.options import Options
from gpupca.engine.planning import budget
from gpupca.engine.progress import progress_bar
from gpupca.engine.request import recipe_for
from gpupca.errors import BadValue
from gpupca.model import Model
from gpupca.solvers.plan import Layout
from gpupca.sources import foreign
from gpupca.sources.base import ROWS, Cut, Source, Stream, Window
from gpupca.sources.shards import Shards, stack
from gpupca.sources.spool import Spool
from gpupca.views.reader import first_bad_value

_BATCH_BYTES = 2**22
_CARD_BATCH_BYTES = 2**26  # A card multiplies less in the time that it takes to launch the work.
_MOST_PENDING = 4096


def chunks(matrix: Source | Stream, features: Any = None, spare: float = 0) -> Iterator[Source]:
    """A stream's chunks, or a source as one chunk. A file's reader may use `spare` bytes to go faster."""
    for chunk in matrix.for_pass(spare) if isinstance(matrix, Stream) else [matrix]:
        if not (isinstance(chunk, (list, np.ndarray)) and np.shape(chunk[:1]) == (0,)):  # a bare empty batch
            if isinstance(chunk, (tuple, list)) and {len(getattr(part, "shape", ())) for part in chunk} >= {1, 2}:
                raise ValueError("A chunk is a pair such as (X, y). Yield X alone: (X for X, y in loader).")
            yield open_source(chunk, features)


@dataclass(frozen=True, eq=False)
class Accumulator:
    """The rows seen so far. `add` returns a new one, so a failure leaves the old one whole.

    Small chunks wait in `pending` until they make a batch. A batch goes into the d x d `digest`; or, where there is
    no room for that or the fit needs the rows again, into `kept`, in memory at first and then on disk.
    """

    options: Options
    keeps_rows: bool = False
    merges: bool = False  # whether it may be merged, for which it spends less of the error budget
    rows: int = 0
    features: int = 0
    names: tuple[str, ...] | None = None
    memory: float = 0
    pending: tuple[tuple[Array, Array | None], ...] = ()  # each a block and its weights
    pending_rows: int = 0
    kept: tuple[tuple[Source, Array | None], ...] = ()
    kept_bytes: int = 0
    spool: Spool | None = None
    digest: Digest | None = None
    weighted: bool = False
    seconds: float = 0.0

    def __getstate__(self) -> dict[str, Any]:
        """A pickle opens on a machine with no card."""
        pending = tuple((CPU.asarray(block), weights) for block, weights in self.pending)
        return vars(replace(self, pending=pending, kept=_on_host(self.kept)))

    def add(self, data: Any, weights: Any = None) -> "Accumulator":
        started, state, matrix = perf_counter(), self, open_matrix(scanned(data, self.options), self.names)
        weights = row_weights(weights, None if isinstance(matrix, Stream) else matrix.shape[0])
        with jobs.job(foreign.card(data) is not None), progress_bar(self.options, "fit", None) as progress:
            for chunk in chunks(matrix, self.names, (self.memory or budget(CPU, self.options)) / 4):
                done, n = state.rows - self.rows, chunk.shape[0]
                if weights is not None and len(weights) < done + n:
                    row_weights(weights, done + n)
                state = state._meet(chunk, chunk.feature_names or matrix.feature_names)
                state = state._add(chunk, None if weights is None else weights[done : done + n])
                if progress:
                    progress.expect(matrix, chunk)
                    progress.advance(Layout.of(chunk).bytes)
        row_weights(weights, state.rows - self.rows)
        seconds = self.seconds + perf_counter() - started
        return replace(state, weighted=self.weighted or weights is not None, seconds=seconds)

    def merge(self, other: "Accumulator") -> "Accumulator":
        """With the rows of another, which has the same options and columns. Rows that it still holds are added anew."""
        if not other.features:
            return self
        if not self.features or (self.keeps_rows and other.digest):
            return replace(other, options=self.options).merge(self)
        if self.features != other.features or (self.names and other.names and self.names != other.names):
            raise ValueError(
                f"One part has {self.features} features and another {other.features}, but to be merged they need the "
                "same columns, with the same names in the same order."
            )
        state = replace(self, options=replace(self.options, progress=False), names=self.names or other.names)
        if other.digest:
            state = replace(state, digest=self.digest.merge(other.digest) if self.digest else other.digest)
        for part, weights in (*other.kept, *other.pending):
            state = state.add(part, weights)
        totals: dict[str, Any] = {"rows": self.rows + other.rows, "seconds": state.seconds + other.seconds}
        return replace(state, options=self.options, weighted=self.weighted or other.weighted, **totals)

    def source(self) -> tuple[Source, Array | None]:
        """All the rows and their weights, if there is no digest."""
        parts = (*self.kept, self._batch()) if self.pending else self.kept
        if len({part.device for part, _ in parts}) > 1:
            parts = _on_host(parts)
        source = Shards([part for part, _ in parts] or [open_source(np.zeros((0, self.features or 1)))])
        source.feature_names = self.names
        return source, _join_weights(parts)

    def model(self, rows: Source | None = None) -> Model:
        """`rows` stands in for `source()`."""
        started, options = perf_counter(), self._inner_options()
        digest = self.digest and (absorb(self.digest, *self._batch(), options) if self.pending else self.digest)
        if digest:
            with np.errstate(all="ignore"):
                model = digest.model(options, self.names)
        else:
            source, weights = self.source()
            options = replace(options, progress=self.options.progress and source.on_disk)
            model = fit_source(rows or source, options, weights)
        return replace(model, report=replace(model.report, seconds=self.seconds + perf_counter() - started))

    def _meet(self, chunk: Source, names: Sequence[str] | None) -> "Accumulator":
        """The first chunk settles the width, and whether there will be a digest."""
        d, options, names = chunk.shape[1], self.options, None if names is None else tuple(names)
        if not self.features:
            recipe_for(options, chunk.dtype, d)
            memory = budget(CPU, options)
            one_pass = options.solver in ("auto", "covariance_eigh", "full") and options.missing != "mean"
            keeps = self.keeps_rows or not one_pass or 256 * d**2 > memory or d > CPU.largest_order
            return replace(self, features=d, names=names, memory=memory, keeps_rows=keeps)
        if d != self.features:
            raise ValueError(
                f"The chunk at row {self.rows} has {d} features, but the chunks before it have {self.features}. "
                "Give every chunk the same columns."
            )
        if names and self.names and names != self.names:
            raise ValueError(
                f"The chunk at row {self.rows} does not have the first chunk's column names, in their order. "
                "Give every chunk the same columns."
            )
        return self

    def _holder(self, chunk: Source) -> Backend:
        """Rows on a card stay there, unless they are to be fitted on the CPU."""
        backend = backends.choose(self.options.device, chunk.device, False)
        return CPU if backend is CPU else backends.holding(chunk.device)

    def _room(self, chunk: Source) -> float:
        holder = self._holder(chunk)
        return self.memory if holder is CPU else min(self.memory, budget(holder, self.options))

    def batch_rows(self, chunk: Source) -> int:
        """Enough that the work on d x d matrices costs little beside the products."""
        row_bytes = Layout.of(chunk).bytes / chunk.shape[0] + 8
        most = min(self._room(chunk) / 8, 2**28) / row_bytes
        least = _BATCH_BYTES if self._holder(chunk) is CPU else _CARD_BATCH_BYTES
        if self.keeps_rows:
            return max(int(min(4 * _BATCH_BYTES / row_bytes, most)), 1)
        return int(max(min(max(least / row_bytes, 16 * self.features), most), self.features))

    def _add(self, chunk: Source, weights: Array | None) -> "Accumulator":
        n, state = chunk.shape[0], self
        if not n:
            return self
        batch = self.batch_rows(chunk)
        try:
            if n >= batch and not self.keeps_rows:
                digest = absorb(self.digest, chunk, weights, self._inner_options(), self.merges)
                return replace(self, rows=self.rows + n, digest=digest)
            for span in chunk.spans(Cut(ROWS, batch)):
                state = state._hold(Window(chunk, span), None if weights is None else weights[span])
                crowded = len(state.pending) >= _MOST_PENDING and state.pending_rows >= self.features
                if state.pending_rows >= batch or crowded or (self.keeps_rows and n > batch):
                    state = state.flushed()
        except BadValue as bad:
            raise BadValue(bad.value, state.rows + bad.row, bad.column) from None
        return state

    def _hold(self, chunk: Source, weights: Array | None) -> "Accumulator":
        """A copy, since a generator may refill its array; checked now, while the call can still be undone."""
        holder, n = self._holder(chunk), chunk.shape[0]
        with backends.holding(chunk.device).active():
            block = holder.asarray(chunk.block(ROWS, slice(0, n)).copy())
            place = first_bad_value(holder, block, self.options.missing != "raise")
        if place:
            raise BadValue(place[2], place[0], place[1])
        entry = (block, None if weights is None else weights.copy())
        return replace(self, rows=self.rows + n, pending=(*self.pending, entry), pending_rows=self.pending_rows + n)

    def _batch(self) -> tuple[Source, Array | None]:
        with (home := backends.holding(foreign.card(self.pending[0][0]))).active():
            batch = stack([home.asarray(block) for block, _ in self.pending])
        return open_source(batch), _join_weights(self.pending)

    def flushed(self) -> "Accumulator":
        """With nothing pending."""
        (source, weights), state = self._batch(), replace(self, pending=(), pending_rows=0)
        if not self.keeps_rows:
            return replace(state, digest=absorb(self.digest, source, weights, self._inner_options(), self.merges))
        spool, held = self.spool, self.kept_bytes + Layout.of(source).bytes
        if held > self.memory / 4:
            spool = spool or Spool()
            source = spool.keep(_host_rows(source))
        elif source.device is not None and held > self._room(source) / 4:
            source = open_source(_host_rows(source))
        return replace(state, kept=(*self.kept, (source, weights)), kept_bytes=held, spool=spool)

    def _inner_options(self) -> Options:
        """Half the memory is for what this holds."""
        return replace(self.options, memory_share=0.5)


def _host_rows(source: Source) -> Array:
    return CPU.asarray(source.block(ROWS, slice(0, source.shape[0])))


def _on_host(parts: tuple[tuple[Source, Array | None], ...]) -> tuple[tuple[Source, Array | None], ...]:
    return tuple((part if part.device is None else open_source(_host_rows(part)), weights) for part, weights in parts)


def _join_weights(parts: tuple[tuple[Any, Array | None], ...]) -> Array | None:
    if all(weights is None for _, weights in parts):
        return None
    return np.concatenate([np.ones(part.shape[0]) if weights is None else weights for part, weights in parts])
