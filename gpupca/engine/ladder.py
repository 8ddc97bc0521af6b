"""Run the cheapest arithmetic that might keep the promise, and climb while the verdict is no."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from gpupca.backends.base import FLOAT32, FLOAT64, Array, Rung, T
from gpupca.engine.options import Options
from gpupca.engine.planning import Plan, make_plan
from gpupca.engine.progress import Progress, progress_bar
from gpupca.engine.request import Size, request_for
from gpupca.engine.verdict import Answer, judge, make_model
from gpupca.errors import BudgetError, PrecisionError, SlowConvergence
from gpupca.model import Model, Report
from gpupca.solvers import covariance, krylov, qr
from gpupca.solvers.lanczos import Limits
from gpupca.solvers.plan import Layout, Route
from gpupca.solvers.spectrum import Spectrum, Wanted
from gpupca.sources.base import ROWS, Cut, Source
from gpupca.views.base import View
from gpupca.views.columns import ColumnView
from gpupca.views.frame import Frame
from gpupca.views.reader import Reader
from gpupca.views.rows import RowView
from gpupca.views.survey import survey

_MOST_PASSES = 1000


class Step(NamedTuple):
    route: Route
    rung: Rung
    solve: Callable[[View], Spectrum]


def first_to_succeed(attempts: Iterable[Callable[[], T]], mend: str) -> T:
    reason = ""
    for attempt in attempts:
        try:
            return attempt()
        except (PrecisionError, np.linalg.LinAlgError) as error:
            reason = str(error)  # Only the text: the traceback would keep the attempt's arrays alive.
    raise PrecisionError(f"The accuracy promise cannot be kept: {reason}. {mend}")


def shrinking(run: Callable[[Options], T], options: Options, peak: Callable[[Options], float]) -> T:
    """If the device runs out of memory, as when another program takes it, try again with half as much."""
    while True:
        try:
            return run(options)
        except BudgetError:
            raise
        except MemoryError:
            pass
        options = replace(options, memory=max(peak(options) // 2, 1))


def fit_source(source: Source, options: Options, weights: Array | None) -> Model:
    wanted = request_for(options, source.dtype, Size.of(source.shape, weights), weights is not None).wanted

    def run(options: Options) -> Model:
        plan = make_plan(source, options, wanted)
        total = plan.route.passes * Layout.of(source).bytes
        with plan.backend.active(), np.errstate(all="ignore"), progress_bar(options, "fit", total) as progress:
            return _Climb(source, options, weights, plan, progress).run()

    return shrinking(run, options, lambda options: make_plan(source, options, wanted).route.bytes)


def usable_rungs(plan: Plan, frame: Frame, options: Options) -> list[Rung]:
    """A rung of 16-bit blocks is exact only on values that are as they were stored, but for a shift."""
    as_stored = frame.weights is None and frame.fill is None and options.scale is False
    return [rung for rung in plan.rungs if as_stored or rung.dtype.itemsize >= 4]


class _Climb:
    def __init__(
        self, source: Source, options: Options, weights: Array | None, plan: Plan, progress: Progress | None
    ) -> None:
        self.started = perf_counter()
        self.source, self.options, self.plan, self.progress = source, options, plan, progress
        self.route, self.reader = plan.route, self._reader(plan.route)
        self.frame, weights = survey(self.reader, weights, options.missing)
        self.size = Size.of(source.shape, weights)
        self.request = request_for(options, source.dtype, self.size)
        self.view = self._view()
        self.iteration_is_slow = False

    def _reader(self, route: Route) -> Reader:
        cut = Cut(route.axis, route.size, route.lanes)
        source = self.source.along(route.axis)
        return Reader(source, self.plan.backend, self.progress.cut(source, cut) if self.progress else cut)

    def _view(self) -> View:
        side = RowView if self.route.axis == ROWS else ColumnView
        return side(self.reader, self.request.recipe, self.frame, self.size.count)

    def run(self) -> Model:
        attempts = (partial(self._attempt, step) for step in self._steps(self.request.wanted))
        answer, step = first_to_succeed(attempts, "Allow more memory, ask for fewer components, or give a larger tol.")
        seconds = perf_counter() - self.started
        report = Report(
            step.route.solver, self.plan.backend.name, step.rung.name, self.reader.passes, answer.error, seconds
        )
        names = self.source.feature_names
        return make_model(answer, self.view.moments, self.options, None if names is None else tuple(names), report)

    def _attempt(self, step: Step) -> tuple[Answer, Step]:
        if step.route != self.route:
            passes = self.reader.passes
            del self.view, self.reader  # They may hold a turned copy of a sparse matrix.
            self.route, self.reader = step.route, self._reader(step.route)
            self.reader.passes, self.view = passes, self._view()
        try:
            spectrum = step.solve(self.view)
        except SlowConvergence:
            self.iteration_is_slow = True
            raise
        return judge(spectrum, self.view.moments, self.request, self.view.axes, step.rung != FLOAT64), step

    def _steps(self, wanted: Wanted) -> Iterator[Step]:
        """Lazy, since what comes next depends on how the last step failed."""
        route, others = self.plan.route, self.plan.others
        rungs = usable_rungs(self.plan, self.frame, self.options)
        direct = next((other for other in others if other.solver != "krylov"), None)
        if route.solver == "krylov":
            limits = self._limits(route, direct if self.options.solver == "auto" else None)
            for rung in rungs:
                if rung in (FLOAT32, FLOAT64) and not self.iteration_is_slow:
                    yield Step(route, rung, partial(krylov.solve, rung=rung, wanted=wanted, limits=limits))
            if self.iteration_is_slow and direct:
                route = direct
        if route.solver in ("covariance_eigh", "gram"):
            # Near a square, the last components are too weak for float32, and its products would save little.
            length, order = self.source.shape[route.axis], self.source.shape[1 - route.axis]
            hopeless = wanted.share is None and wanted.count > 0.9 * order and length < 3 * order
            for rung in rungs[-1:] if hopeless else rungs:
                yield Step(route, rung, partial(covariance.solve, rung=rung, wanted=wanted))
        # Last come the two ways that square nothing, the planned or the quicker one first.
        exact = {other.solver: other for other in reversed((route, *others)) if other.solver in ("full", "krylov")}
        for other in sorted(exact.values(), key=lambda other: other.seconds * (3 if other.block else other != route)):
            if other.solver == "full":
                yield Step(other, FLOAT64, partial(qr.solve, wanted=wanted))
            elif not self.iteration_is_slow:
                limits = self._limits(other, exact.get("full"))
                yield Step(other, FLOAT64, partial(krylov.solve_in_stages, wanted=wanted, limits=limits))

    def _limits(self, route: Route, direct: Route | None) -> Limits:
        """The iteration may take as long as the direct solver that waits behind it."""
        steps = _MOST_PASSES if direct is None else int(route.passes * max(direct.seconds / route.seconds, 1))
        return Limits(route.block, route.capacity, min(steps, _MOST_PASSES), direct is not None, self.options.seed)
