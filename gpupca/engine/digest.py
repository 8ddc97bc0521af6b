"""Boil chunks of rows down to a d x d summary, and solve that."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpupca import backends
from gpupca.backends.base import FLOAT64, Array, Rung
from gpupca.backends.cpu import CPU
from gpupca.engine.options import Options
from gpupca.engine.planning import Plan, make_plan, repays_card
from gpupca.engine.request import Size, request_for
from gpupca.engine.retries import first_to_succeed, on_card_or_cpu, shrinking
from gpupca.engine.verdict import judge, make_model
from gpupca.model import Model, Report
from gpupca.solvers import running
from gpupca.solvers.spectrum import Wanted
from gpupca.sources.base import ROWS, Cut, Source
from gpupca.sources.cached import Cached
from gpupca.views.moments import Recipe
from gpupca.views.reader import Reader
from gpupca.views.rows import RowView, padded_rows
from gpupca.views.survey import survey


@dataclass(frozen=True, eq=False)
class Digest:
    summary: running.Summary
    rows: int  # that have any weight
    dtype: np.dtype[Any]  # that holds every chunk
    tol: float  # the coarsest that any chunk was summarised for
    rung: Rung  # the last chunk's; the next starts from it
    device: str
    evenness: float = 1.0  # of the weights, as in `Size`

    def merge(self, other: "Digest") -> "Digest":
        dtype, tol = np.result_type(self.dtype, other.dtype), max(self.tol, other.tol)
        summary, rows = self.summary.merge(other.summary), self.rows + other.rows
        squares = sum((part.summary.count / summary.count) ** 2 / (part.rows * part.evenness) for part in (self, other))
        return Digest(summary, rows, dtype, tol, other.rung, other.device, 1 / (rows * squares))

    def model(self, options: Options, names: tuple[str, ...] | None) -> Model:
        return on_card_or_cpu("fit", partial(self._solve, names), replace(options, tol=self.tol))

    def _solve(self, names: tuple[str, ...] | None, options: Options) -> Model:
        d = len(self.summary.origin)
        size = Size(self.rows, self.summary.count, d, self.evenness)
        request = request_for(options, self.dtype, size, size.count != size.rows)
        repays = repays_card("fit", d**3 / CPU.speeds.eigh, 8 * d**2)
        backend = backends.choose(options.device, self.summary.card, repays)
        summary, moments = self.summary.on(backend), self.summary.moments(request.recipe)
        moments.check_range(FLOAT64.dtype)

        def axes(vectors: Array, values: Array, count: int, dtype: np.dtype[Any]) -> Array:
            return padded_rows(backend.to_host(vectors).T, count)

        def attempt(solver: str) -> Model:
            solve = running.solve_unsquared if solver == "full" else running.solve_squared
            answer = judge(solve(backend, summary, moments, request.wanted), moments, request, axes, FLOAT64)
            report = Report(solver, self.device, self.rung.name, 1, answer.error, 0.0)
            return make_model(answer, moments, options, names, report)

        solvers = ["full"] if options.solver == "full" else ["covariance_eigh", "full"]
        with backend.active():
            return first_to_succeed((partial(attempt, solver) for solver in solvers), "Fit the rows in one call.")


def absorb(
    before: Digest | None, chunk: Source, weights: Array | None, options: Options, merges: bool = False
) -> Digest | None:
    """The digest with one more chunk in it, by the cheapest arithmetic that is safe for that chunk."""
    d, asked = chunk.shape[1], options.n_components
    dtype = np.result_type(before.dtype, chunk.dtype) if before else chunk.dtype
    count = d if asked in (None, "mle") or options.share else min(int(asked), d)
    wanted = Wanted(count, options.share, options.tolerance(dtype))
    cached = chunk if isinstance(chunk, Cached) else Cached(chunk)
    # The rows so far are the best guess of how many are to come, and so of whether a GPU will repay its start.
    repeats = 1 + (before.rows if before else 0) / chunk.shape[0]

    def plan_for(options: Options) -> Plan:
        cached.release()
        options = replace(options, solver="covariance_eigh")
        return make_plan(cached.source, options, wanted, weights is not None, repeats)

    def run(options: Options) -> Digest | None:
        plan = plan_for(options)
        if plan.job.cached:
            cached.keep_on(plan.backend)
        with plan.backend.active():
            past = before and replace(before, summary=before.summary.on(plan.backend))
            digest = _summarise(past, cached, weights, options, plan, wanted, merges)
            return past.merge(digest) if past and digest else digest or before

    return on_card_or_cpu("fit", lambda options: shrinking(run, options, lambda o: plan_for(o).bytes), options)


def _summarise(
    before: Digest | None,
    chunk: Source,
    weights: Array | None,
    options: Options,
    plan: Plan,
    wanted: Wanted,
    merges: bool,
) -> Digest | None:
    reader = Reader(chunk.along(ROWS), plan.backend, Cut(ROWS, plan.route.size, plan.route.lanes))
    frame, weights = survey(reader, weights, options.missing)
    size = Size.of(chunk.shape, weights)
    if not size.count:
        return None
    # Scaling comes last, but it must be known now that every column, however faint, will count.
    scale = False if options.scale is False else np.ones(size.features)
    view = RowView(reader, Recipe(chunk.dtype, scale=scale, partial=True), frame, size.count)

    def attempt(rung: Rung | None) -> Digest:
        past = before.summary if before else None
        if before and rung and rung.name != before.rung.name:
            past = replace(before.summary, least=0.0)  # It must be found again, with this rung's own checks.
        summary = running.by_products(view, rung, wanted, past, merges) if rung else running.by_qr(view)
        return Digest(summary, size.rows, chunk.dtype, wanted.tol, rung or FLOAT64, plan.backend.name, size.evenness)

    earlier = before.rows if before else 0
    rungs = [] if options.solver == "full" else plan.rungs(plan.route, earlier)
    names = [rung.name for rung in rungs]
    # A rung that failed gets another chance each time that the rows double, since errors then count for less.
    if before and before.rung.name in names and earlier.bit_length() == (earlier + size.rows).bit_length():
        rungs = rungs[names.index(before.rung.name) :]
    return first_to_succeed((partial(attempt, rung) for rung in (*rungs, None)), "Check the device.")
