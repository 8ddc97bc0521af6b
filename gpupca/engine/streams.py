"""Fit rows that come in chunks: exactly, in one pass, within the memory budget."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from gpupca import backends
from gpupca.backends.base import FLOAT64, Array
from gpupca.backends.cpu import CPU
from gpupca.engine.inputs import open_matrix, open_source, row_weights
from gpupca.engine.ladder import first_to_succeed, fit_source, usable_rungs
from gpupca.engine.options import Options
from gpupca.engine.planning import budget, make_plan
from gpupca.engine.progress import progress_bar
from gpupca.engine.request import Size, recipe_for, request_for
from gpupca.engine.verdict import judge, make_model
from gpupca.errors import BadValue
from gpupca.model import Model, Report
from gpupca.solvers import running
from gpupca.solvers.plan import Layout
from gpupca.solvers.spectrum import Wanted
from gpupca.sources.base import ROWS, Cut, Source, Stream, Window
from gpupca.sources.shards import Shards, stack
from gpupca.sources.spool import Spool
from gpupca.views.moments import Recipe
from gpupca.views.reader import Reader, first_bad_value
from gpupca.views.rows import RowView, padded_rows
from gpupca.views.survey import survey

_BATCH_BYTES = 2**22
_MOST_PENDING = 4096


def chunks(matrix: Source | Stream, features: Any = None) -> Iterator[Source]:
    """A stream's chunks, or a source as one chunk."""
    for chunk in matrix if isinstance(matrix, Stream) else [matrix]:
        if not (isinstance(chunk, (list, np.ndarray)) and np.shape(chunk[:1]) == (0,)):  # a bare empty batch
            yield open_source(chunk, features)


@dataclass(frozen=True, eq=False)
class Accumulator:
    """The rows seen so far. `add` returns a new one, so a failure leaves the old one whole.

    Small chunks wait in `pending` until they make a batch. A batch goes into the d x d `summary`; or, where there is
    no room for that or the fit needs the rows again, into `kept`, in memory at first and then on disk.
    """

    options: Options
    keeps_rows: bool = False
    rows: int = 0
    features: int = 0
    names: tuple[str, ...] | None = None
    memory: float = 0
    pending: tuple[tuple[Array, Array | None], ...] = ()  # each a block and its weights
    pending_rows: int = 0
    kept: tuple[tuple[Source, Array | None], ...] = ()
    kept_bytes: int = 0
    spool: Spool | None = None
    summary: running.Summary | None = None
    summary_rows: int = 0  # that have any weight
    dtype: Any = None  # of the first rows in the summary
    weighted: bool = False
    device: str = "cpu"
    precision: str = ""  # the finest that a chunk has needed
    seconds: float = 0.0

    def add(self, data: Any, weights: Any = None) -> "Accumulator":
        started, matrix = perf_counter(), open_matrix(data, self.names)
        weights = row_weights(weights, None if isinstance(matrix, Stream) else matrix.shape[0])
        state, first = self, self.rows
        with progress_bar(self.options, "fit", None) as progress, np.errstate(all="ignore"):
            for chunk in chunks(matrix, self.names):
                own = slice(state.rows - first, state.rows - first + chunk.shape[0])
                state = state._meet(chunk, matrix.feature_names)
                state = state._add(chunk, None if weights is None else row_weights(weights[own], chunk.shape[0]))
                if progress:
                    progress.advance(Layout.of(chunk).bytes)
        row_weights(weights, state.rows - first)
        return replace(
            state,
            seconds=self.seconds + perf_counter() - started,
            weighted=self.weighted or weights is not None,
        )

    def _meet(self, chunk: Source, names: Any) -> "Accumulator":
        """The first chunk settles the width, and whether there will be a summary."""
        d, options, names = chunk.shape[1], self.options, chunk.feature_names or names
        if not self.features:
            recipe_for(options, chunk.dtype, d)
            backends.choose(options.device, chunk.device, False)
            memory = budget(CPU, options)
            summarises = options.solver in ("auto", "covariance_eigh", "full") and options.missing != "mean"
            keeps = self.keeps_rows or not summarises or 160 * d**2 > memory or d > CPU.largest_order
            return replace(self, features=d, names=names and tuple(names), memory=memory, keeps_rows=keeps)
        if d != self.features:
            raise ValueError(
                f"The chunk at row {self.rows} has {d} features, but the chunks before it have {self.features}. "
                "Give every chunk the same columns."
            )
        if names and self.names and tuple(names) != self.names:
            raise ValueError(
                f"The chunk at row {self.rows} has other column names, or another order, than the first. Reorder it."
            )
        return self

    def _batch_rows(self, chunk: Source) -> int:
        row_bytes = Layout.of(chunk).bytes / chunk.shape[0] + 8
        most = min(self.memory / 8, 2**28) / row_bytes
        if self.keeps_rows:
            return max(int(min(4 * _BATCH_BYTES / row_bytes, most)), 1)
        return int(max(min(max(_BATCH_BYTES / row_bytes, 16 * self.features), most), self.features))

    def _add(self, chunk: Source, weights: Array | None) -> "Accumulator":
        n, state = chunk.shape[0], self
        if not n:
            return self
        batch = self._batch_rows(chunk)
        try:
            if n >= batch and not self.keeps_rows:
                return replace(self._summarise(chunk, weights), rows=self.rows + n)
            for span in Cut(ROWS, batch).spans(n):
                state = state._hold(Window(chunk, span), None if weights is None else weights[span])
                if state.pending_rows >= batch or (
                    len(state.pending) >= _MOST_PENDING and state.pending_rows >= self.features
                ):
                    state = state._flush()
        except BadValue as bad:
            raise BadValue(bad.value, state.rows + bad.row, bad.column) from None
        return state

    def _hold(self, chunk: Source, weights: Array | None) -> "Accumulator":
        """A copy, since a generator may refill its array; checked now, while the error can still be undone."""
        backend = backends.choose("cpu" if chunk.device is None else "cuda", chunk.device, False)
        n = chunk.shape[0]
        with backend.active():
            block = chunk.block(ROWS, slice(0, n)).copy()
            if place := first_bad_value(backend, block, self.options.missing != "raise"):
                raise BadValue(place[2], place[0], place[1])
        entry = (CPU.asarray(block), None if weights is None else weights.copy())
        return replace(self, rows=self.rows + n, pending=(*self.pending, entry), pending_rows=self.pending_rows + n)

    def _flush(self, keep: bool = False) -> "Accumulator":
        if not self.pending:
            return self
        block, weights = stack([block for block, _ in self.pending]), _join_weights(self.pending)
        state, source = replace(self, pending=(), pending_rows=0), open_source(block)
        if not (keep or self.keeps_rows):
            return state._summarise(source, weights)
        spool, held = self.spool, self.kept_bytes + Layout.of(source).bytes
        if held > self.memory / 4 and not keep:
            spool = spool or Spool()
            source = spool.keep(block)
        return replace(state, kept=(*self.kept, (source, weights)), kept_bytes=held, spool=spool)

    def _inner_options(self) -> Options:
        """Half the memory is for what this holds."""
        return replace(self.options, memory=self.options.memory and max(self.options.memory // 2, 1), progress=False)

    def _summarise(self, chunk: Source, weights: Array | None) -> "Accumulator":
        d, options, dtype = (
            self.features,
            replace(self._inner_options(), solver="auto"),
            self.dtype or chunk.dtype,
        )
        asked = options.n_components
        count = min(asked, d) if asked not in (None, "mle") and not options.share else d
        wanted = Wanted(int(count), options.share, options.tolerance(dtype))
        plan = make_plan(chunk, options, wanted, ("covariance_eigh",))
        with plan.backend.active():
            reader = Reader(chunk.along(ROWS), plan.backend, Cut(ROWS, plan.route.size, plan.route.lanes))
            frame, weights = survey(reader, weights, options.missing)
            size = Size.of(chunk.shape, weights)
            if not size.count:
                return self
            # Scaling comes last, but it must be known that every column will then count.
            view = RowView(
                reader,
                Recipe(chunk.dtype, scale=options.scale is not False and np.ones(d)),
                frame,
                size.count,
            )
            rungs = [] if self.options.solver == "full" else usable_rungs(plan, frame, options)
            names = [rung.name for rung in rungs]
            ways = {rung.name: partial(running.by_products, view, rung, wanted, self.summary) for rung in rungs}
            ways = dict(list(ways.items())[names.index(self.precision) if self.precision in names else 0 :])
            attempts = [*ways.items(), (FLOAT64.name, partial(running.by_qr, view))]
            name, summary = first_to_succeed((partial(_named, *attempt) for attempt in attempts), "")
        summary = summary if self.summary is None else self.summary.merge(summary)
        rows = self.summary_rows + size.rows
        return replace(self, summary=summary, summary_rows=rows, dtype=dtype, device=plan.backend.name, precision=name)

    def source(self) -> tuple[Source, Array | None]:
        """All the rows and their weights, if there is no summary."""
        kept = self._flush(keep=True).kept
        source = Shards([part for part, _ in kept]) if kept else open_source(np.zeros((0, self.features or 1)))
        source.feature_names = self.names
        return source, _join_weights(kept)

    def model(self) -> Model:
        started = perf_counter()
        if self.summary is None:
            source, weights = self.source()
            model = fit_source(
                source,
                self._inner_options() if source.on_disk else replace(self.options, progress=False),
                weights,
            )
        else:
            with np.errstate(all="ignore"):
                model = self._flush()._solve()
        return replace(model, report=replace(model.report, seconds=self.seconds + perf_counter() - started))

    def _solve(self) -> Model:
        summary, options = self.summary, self.options
        assert summary is not None
        request = request_for(options, self.dtype, Size(self.summary_rows, summary.count, self.features), self.weighted)
        moments, backend = summary.moments(request.recipe), backends.choose(self.device, None, False)
        moments.check_range(FLOAT64.dtype)

        def attempt(solver: str) -> Model:
            solve = running.solve_unsquared if solver == "full" else running.solve_squared
            spectrum = solve(backend, summary, moments, request.wanted)
            answer = judge(spectrum, moments, request, lambda v, _, k, __: padded_rows(backend.to_host(v).T, k), False)
            return make_model(
                answer,
                moments,
                options,
                self.names,
                Report(solver, backend.name, self.precision, 1, answer.error, 0),
            )

        solvers = ["full"] if options.solver == "full" else ["covariance_eigh", "full"]
        with backend.active():
            mend = "The rows were summarised for the settings in force when they came. Fit them again with the present ones."
            return first_to_succeed((partial(attempt, solver) for solver in solvers), mend)


def _named(name: str, make: Any) -> tuple[str, running.Summary]:
    return name, make()


def _join_weights(parts: tuple[tuple[Any, Array | None], ...]) -> Array | None:
    if all(weights is None for _, weights in parts):
        return None
    return np.concatenate([np.ones(part.shape[0]) if weights is None else weights for part, weights in parts])
