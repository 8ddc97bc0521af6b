"""Run the cheapest arithmetic that might keep the promise, and climb while the verdict is no."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from gpupca.backends.base import FLOAT64, Array, Rung
from gpupca.engine.options import Options
from gpupca.engine.planning import Plan, make_plan
from gpupca.engine.progress import Progress, progress_bar
from gpupca.engine.request import Size, request_for
from gpupca.engine.retries import first_to_succeed, on_card_or_cpu, shrinking
from gpupca.engine.verdict import Answer, judge, make_model
from gpupca.errors import PrecisionError, SlowConvergence, TooManyComponents
from gpupca.model import Model, Report
from gpupca.solvers import covariance, krylov, qr
from gpupca.solvers.lanczos import Limits
from gpupca.solvers.plan import Layout, Route
from gpupca.solvers.spectrum import Spectrum, Wanted
from gpupca.sources.base import ROWS, Cut, Source
from gpupca.sources.cached import Cached
from gpupca.views.base import View
from gpupca.views.columns import ColumnView
from gpupca.views.reader import Reader
from gpupca.views.rows import RowView
from gpupca.views.survey import survey

_MOST_PASSES = 1000
_TRIAL_PASSES = 12


class Step(NamedTuple):
    route: Route
    rung: Rung
    solve: Callable[[View], Spectrum]


def fit_source(source: Source, options: Options, weights: Array | None) -> Model:
    """Given a `Cached` source, it leaves there the blocks that it kept on a card."""
    wanted = request_for(options, source.dtype, Size.of(source.shape, weights), weights is not None).wanted
    cached = source if isinstance(source, Cached) else Cached(source)

    def plan_for(options: Options) -> Plan:
        cached.release()
        return make_plan(cached.source, options, wanted, weights is not None)

    def run(options: Options) -> Model:
        plan = plan_for(options)
        total = (plan.route.passes + plan.surveys[0]) * Layout.of(source).bytes
        with plan.backend.active(), np.errstate(all="ignore"), progress_bar(options, "fit", total) as progress:
            return _Climb(cached, options, weights, plan, progress).run()

    return on_card_or_cpu("fit", lambda options: shrinking(run, options, lambda o: plan_for(o).bytes), options)


def check_fraction(source: Source, options: Options, plan: Plan) -> None:
    """Raise now if a few passes show that the plan's iteration will not reach its variance fraction."""
    if not plan.job.by_share or any(route.solver != "krylov" for route in plan.others):
        return
    with plan.backend.active(), np.errstate(all="ignore"):
        climb = _Climb(Cached(source), options, None, plan, None)
        limits = climb.limits(plan.route, None)._replace(steps=_TRIAL_PASSES // 2)
        try:
            krylov.solve(climb.view, plan.rungs(plan.route)[0], climb.request.wanted, limits)
        except TooManyComponents:
            raise
        except PrecisionError:
            return  # The fit has more passes and finer arithmetic to try.


class _Climb:
    def __init__(
        self, source: Cached, options: Options, weights: Array | None, plan: Plan, progress: Progress | None
    ) -> None:
        self.started = perf_counter()
        self.source, self.options, self.plan, self.progress = source, options, plan, progress
        if plan.job.cached:
            source.keep_on(plan.backend)
        self.route, self.reader = plan.route, self._reader(plan.route)
        self.frame, weights = survey(self.reader, weights, options.missing)
        self.size = Size.of(source.shape, weights)
        self.request = request_for(options, source.dtype, self.size)
        self.view = self._view()
        self.iteration_is_slow = False
        self.krylov_passes = 0

    def _reader(self, route: Route) -> Reader:
        cut = Cut(route.axis, route.size, route.lanes)
        if route.bytes + self.plan.cached_bytes > self.plan.memory:
            self.source.release()
        source = self.source.along(route.axis)
        return Reader(source, self.plan.backend, self.progress.cut(source, cut) if self.progress else cut)

    def _view(self) -> View:
        side = RowView if self.route.axis == ROWS else ColumnView
        return side(self.reader, self.request.recipe, self.frame, self.size.count)

    def run(self) -> Model:
        attempts = (partial(self._attempt, step) for step in self._steps(self.request.wanted))
        answer, step = first_to_succeed(attempts, "Allow more memory, ask for fewer components, or give a larger tol.")
        seconds, solver, passes = perf_counter() - self.started, step.route.solver, self.reader.passes
        report = Report(solver, self.plan.backend.name, step.rung.name, passes, answer.error, seconds)
        report = replace(report, krylov_passes=0 if solver == "krylov" else self.krylov_passes)
        names = self.source.feature_names
        return make_model(answer, self.view.moments, self.options, None if names is None else tuple(names), report)

    def _attempt(self, step: Step) -> tuple[Answer, Step]:
        if step.route != self.route:
            passes = self.reader.passes
            del self.view, self.reader  # They may hold a turned copy of a sparse matrix.
            self.route, self.reader = step.route, self._reader(step.route)
            self.reader.passes, self.view = passes, self._view()
        before = self.reader.passes
        try:
            spectrum = step.solve(self.view)
        except SlowConvergence:
            self.iteration_is_slow = True
            raise
        finally:
            self.krylov_passes += (self.reader.passes - before) * (step.route.solver == "krylov")
        return judge(spectrum, self.view.moments, self.request, self.view.axes, step.rung), step

    def _steps(self, wanted: Wanted) -> Iterator[Step]:
        """Lazy, since what comes next depends on how the last step failed."""
        route, others = self.plan.route, self.plan.others
        direct = next((other for other in others if other.solver != "krylov"), None)
        if route.solver == "krylov":
            limits = self.limits(route, direct if self.options.solver == "auto" else None)
            for rung in self.plan.rungs(route):
                if not self.iteration_is_slow:
                    yield Step(route, rung, partial(krylov.solve, rung=rung, wanted=wanted, limits=limits))
            if self.iteration_is_slow and direct:
                route = direct
        if route.solver in ("covariance_eigh", "gram"):
            for rung in self.plan.rungs(route):
                yield Step(route, rung, partial(covariance.solve, rung=rung, wanted=wanted))
        # Last come the two ways that square nothing, the planned or the quicker one first.
        exact = {other.solver: other for other in reversed((route, *others)) if other.solver in ("full", "krylov")}
        for other in sorted(exact.values(), key=lambda other: other.seconds * (3 if other.block else other != route)):
            if other.solver == "full":
                yield Step(other, FLOAT64, partial(qr.solve, wanted=wanted))
            elif not self.iteration_is_slow:
                limits = self.limits(other, exact.get("full"))
                yield Step(other, FLOAT64, partial(krylov.solve_in_stages, wanted=wanted, limits=limits))

    def limits(self, route: Route, direct: Route | None) -> Limits:
        """The iteration may take as long as the direct solver that waits behind it."""
        steps = _MOST_PASSES if direct is None else int(route.passes * max(direct.seconds / route.seconds, 1))
        return Limits(route.block, route.capacity, min(steps, _MOST_PASSES), direct is not None, self.options.seed)
