"""Run a plan: each attempt in turn until one is accurate, and the whole again if the device runs out of memory."""

import math
from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from gpupca._types import HostArray
from gpupca.backends import cuda, devices
from gpupca.errors import BudgetError, Hint, Message, PrecisionError, SlowConvergence, TooManyComponents
from gpupca.fit import small
from gpupca.fit.accuracy import check_accuracy, make_model
from gpupca.fit.plan import Plan, make_plan
from gpupca.inputs.opening import bare, open_matrix, row_weights, scanned
from gpupca.model import Model, Report
from gpupca.model.selection import reduced
from gpupca.options import Options, SampleSize
from gpupca.preprocess.columns import ColumnOperator
from gpupca.preprocess.means import fit_steps
from gpupca.preprocess.operator import RowOperator
from gpupca.preprocess.steps import BlockSteps
from gpupca.progress import Progress, progress_bar
from gpupca.solvers.costs import Route
from gpupca.sources.base import ROWS, Blocking, BlockReader, Source, Stream
from gpupca.sources.cached import Cached


def fit(data: Any, options: Options, weights: Any = None) -> Model:
    matrix = open_matrix(scanned(data, options.budget))
    if weights is None and (model := fit_if_small(matrix, options)):
        return model
    with devices.Job(data):
        if isinstance(matrix, Stream):
            from gpupca.fit.incremental import IncrementalFit  # It builds on this module.

            return IncrementalFit(options).add(matrix, weights).model()
        model = fit_source(matrix, options, row_weights(weights, matrix.shape[0]))
    return reduced(model, "mle") if options.n_components == "mle" else model  # The solver found every component.


def fit_if_small(matrix: Source | Stream, options: Options) -> Model | None:
    array = bare(matrix)
    if type(array) is not np.ndarray or array.shape[1] > small.MAX_FEATURES or array.size > small.MAX_VALUES:
        return None
    model = small.fit_small(array, options, matrix.feature_names)
    return reduced(model, "mle") if model and options.n_components == "mle" else model


def fit_source(source: Source, options: Options, weights: HostArray | None) -> Model:
    """Given a `Cached` source, it leaves there the blocks that it kept on a GPU."""
    weighted = weights is not None
    problem = options.problem(source.dtype, SampleSize.of(source.shape, weights), weighted)
    retries = Retries("fit", options)
    while True:
        with retries:
            plan = make_plan(uncached(source), retries.options, problem, weighted)
            retries.peak = plan.bytes
            n_bytes = (plan.route.passes + plan.first_passes[0]) * source.storage.bytes
            bar = progress_bar(options, "fit", n_bytes) if options.progress else nullcontext()
            with plan.backend.active(), np.errstate(all="ignore"), bar as progress:
                return run_plan(plan, cached_for(plan, source), options, weights, progress)


def run_plan(
    plan: Plan, source: Source, options: Options, weights: HostArray | None, progress: Progress | None
) -> Model:
    started = perf_counter()
    route = plan.route
    reader = reader_for(plan, route, source, progress)
    steps = BlockSteps(source.dtype)
    if weights is not None or options.missing != "raise":  # Only these need a pass before the products.
        steps, weights = fit_steps(reader, weights, options.missing)
    problem = options.problem(source.dtype, SampleSize.of(source.shape, weights))

    def operator() -> RowOperator | ColumnOperator:
        side = RowOperator if reader.blocking.axis == ROWS else ColumnOperator
        return side(reader, problem.preprocessing, steps, problem.size.n_samples)

    A = operator()
    escalation = Escalation()
    krylov_passes = 0
    spectrum = moments = None
    for attempt in plan.attempts:
        is_krylov = attempt.route.solver == "krylov"
        if is_krylov if escalation.stalled else attempt.only_if_stalled:
            continue
        n_passes = reader.n_passes
        if moments:
            A = A.recentred(moments)
        if attempt.route != route:
            del A, reader  # They may hold a converted copy of a sparse matrix.
            route = attempt.route
            reader = reader_for(plan, route, source, progress, n_passes)
            A = operator()
        with escalation:
            spectrum, moments = attempt.solver(A, problem, attempt.precision)
            components = check_accuracy(spectrum, moments, problem, attempt.precision, A.components)
            seconds = perf_counter() - started
            names = route.solver, plan.backend.name, attempt.precision.name
            report = Report(*names, reader.n_passes, components.error, seconds, 0 if is_krylov else krylov_passes)
            return make_model(components, moments, problem, options, source.feature_names, report)
        spectrum = None  # Its vectors would take room from the next attempt.
        krylov_passes += is_krylov * (reader.n_passes - n_passes)
    tol = Hint("tol", in_python="tol")
    raise escalation.failure(Message("Allow more memory, ask for fewer components, or give a larger ", tol, "."))


def reader_for(plan: Plan, route: Route, source: Source, progress: Progress | None, n_passes: int = 0) -> BlockReader:
    if route.bytes + plan.cached_bytes > plan.memory:
        uncached(source)
    source = source.reorient(route.axis)
    blocking = Blocking(route.axis, route.block_size, route.n_threads)
    return BlockReader(source, plan.backend, progress.blocking(source, blocking) if progress else blocking, n_passes)


def cached_for(plan: Plan, source: Source) -> Source:
    if not plan.cached_bytes:
        return source
    cached = source if isinstance(source, Cached) else Cached(source)
    cached.keep_on(plan.backend)
    return cached


def uncached(source: Source) -> Source:
    if isinstance(source, Cached):
        source.release()
    return source


class Escalation:
    """A context for each attempt in turn. It absorbs a failure of accuracy, so that the next can be made."""

    def __init__(self) -> None:
        self.stalled = False  # whether an iteration has converged too slowly
        self._kind: type[BaseException] = PrecisionError
        self._reason = ""  # Only the text is kept: a traceback would keep the attempt's arrays alive.

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> bool:
        if not (kind and issubclass(kind, (PrecisionError, np.linalg.LinAlgError))):
            return False
        self.stalled |= issubclass(kind, SlowConvergence)
        self._kind = kind
        self._reason = str(error)
        return True

    def failure(self, hint: str) -> PrecisionError:
        if issubclass(self._kind, TooManyComponents):
            return TooManyComponents(self._reason)
        return PrecisionError(Message("The accuracy promise cannot be kept: ", self._reason, ". ", hint))


class Retries:
    """A context for a job in a loop. It absorbs a lack of memory, and changes `options` for the next round.

    If the device runs out, as when another program takes its memory, the job gets half of its `peak`.
    If "auto" chose a GPU that has too little for it, the job moves to the CPU.
    """

    def __init__(self, kind: devices.JobKind, options: Options) -> None:
        self.options = options
        self.peak: float | None = None  # bytes; the job sets it once it has a plan
        self._kind = kind
        self._given = options
        self._has_moved = False

    def __enter__(self) -> None:
        self.peak = None
        self._job = devices.Job().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        self._job.__exit__()
        used_gpu = bool(self._job.gpus) and not self._has_moved
        if error is None:
            self._job.note_compiled(self._kind)
            if self._has_moved:
                devices.warn_of_fallback(f"It has too little free memory for this job: {cuda.BUSY}")
            return False
        half = (self.peak or 0) // 2
        can_shrink = 0 < half < (self.options.memory or math.inf)
        if isinstance(error, MemoryError) and not isinstance(error, BudgetError) and can_shrink:
            self.options = replace(self.options, memory=half)
            return True
        if used_gpu and isinstance(error, (MemoryError, PrecisionError)) and devices.is_auto(self._given.device):
            self.options = replace(self._given, device="cpu")
            self._has_moved = True
            return True
        if used_gpu and isinstance(error, BudgetError) and not self._given.memory:
            raise BudgetError(Message(str(error), f" If the GPU is busy, {cuda.BUSY}")) from None
        return False
