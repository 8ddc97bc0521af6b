"""Boil chunks of rows down to a d x d summary, and solve that."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpupca import backends
from gpupca.backends.base import FLOAT64, Array, Rung
from gpupca.engine.ladder import first_to_succeed, usable_rungs
from gpupca.engine.options import Options
from gpupca.engine.planning import make_plan
from gpupca.engine.request import Size, request_for
from gpupca.engine.verdict import judge, make_model
from gpupca.model import Model, Report
from gpupca.solvers import running
from gpupca.solvers.spectrum import Wanted
from gpupca.sources.base import ROWS, Cut, Source
from gpupca.views.moments import Recipe
from gpupca.views.reader import Reader
from gpupca.views.rows import RowView, padded_rows
from gpupca.views.survey import survey

_LARGE_ORDER = 3000  # from which the eigenproblem alone repays starting a GPU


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
        summary, d, options = self.summary, len(self.summary.origin), replace(options, tol=self.tol)
        size = Size(self.rows, summary.count, d, self.evenness)
        request = request_for(options, self.dtype, size, summary.count != self.rows)
        backend, moments = backends.choose(options.device, None, d >= _LARGE_ORDER), summary.moments(request.recipe)
        moments.check_range(FLOAT64.dtype)

        def axes(vectors: Array, values: Array, count: int, dtype: np.dtype[Any]) -> Array:
            return padded_rows(backend.to_host(vectors).T, count)

        def attempt(solver: str) -> Model:
            solve = running.solve_unsquared if solver == "full" else running.solve_squared
            answer = judge(solve(backend, summary, moments, request.wanted), moments, request, axes, coarse=False)
            report = Report(solver, self.device, self.rung.name, 1, answer.error, 0.0)
            return make_model(answer, moments, options, names, report)

        solvers = ["full"] if options.solver == "full" else ["covariance_eigh", "full"]
        with backend.active():
            return first_to_succeed((partial(attempt, solver) for solver in solvers), "Fit the rows in one call.")


def absorb(
    before: Digest | None, chunk: Source, weights: Array | None, options: Options, merges: bool = False
) -> Digest | None:
    """The digest with one more chunk in it, by the cheapest arithmetic that is safe for that chunk."""
    (n, d), asked = chunk.shape, options.n_components
    dtype, past = (np.result_type(before.dtype, chunk.dtype), before.summary) if before else (chunk.dtype, None)
    count = d if asked in (None, "mle") or options.share else min(int(asked), d)
    wanted = Wanted(count, options.share, options.tolerance(dtype))
    # The rows so far are the best guess of how many are to come, and so of whether a GPU will repay its start.
    plan = make_plan(chunk, replace(options, solver="covariance_eigh"), wanted, 1 + (before.rows if before else 0) / n)
    with plan.backend.active():
        reader = Reader(chunk.along(ROWS), plan.backend, Cut(ROWS, plan.route.size, plan.route.lanes))
        frame, weights = survey(reader, weights, options.missing)
        size = Size.of(chunk.shape, weights)
        if not size.count:
            return before
        # Scaling comes last, but it must be known now that every column, however faint, will count.
        scale = False if options.scale is False else np.ones(d)
        view = RowView(reader, Recipe(chunk.dtype, scale=scale), frame, size.count)

        def attempt(rung: Rung | None) -> Digest:
            summary = running.by_products(view, rung, wanted, past, merges) if rung else running.by_qr(view)
            return Digest(summary, size.rows, dtype, wanted.tol, rung or FLOAT64, plan.backend.name, size.evenness)

        rungs = [] if options.solver == "full" else usable_rungs(plan, frame, options)
        if before and before.rung in rungs:
            rungs = rungs[rungs.index(before.rung) :]
        digest = first_to_succeed((partial(attempt, rung) for rung in (*rungs, None)), "Check the device.")
    return before.merge(digest) if before else digest
