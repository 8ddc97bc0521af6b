"""Choose the device, the memory budget, the route and the arithmetic, before any work."""

import math
from typing import NamedTuple

from gpupca import backends
from gpupca.backends import jobs
from gpupca.backends.base import FLOAT32, FLOAT64, Backend, Rung
from gpupca.backends.cpu import CPU
from gpupca.engine.options import Options, format_bytes
from gpupca.errors import BudgetError
from gpupca.model.rules import needs_spectrum
from gpupca.solvers.plan import Job, Layout, Machine, Route, routes
from gpupca.solvers.spectrum import Wanted
from gpupca.sources.base import ROWS, Source
from gpupca.sources.dtypes import F32, is_narrow, is_whole

AMPLE = 2**27  # bytes that a job may take without asking what is free
_RATED_CORES = 2  # that the CPU's nominal speeds are for
_ROWS_PER_COMPONENT = 50  # with fewer, the rounding of values to TF32 does not average out to within 1e-4


class Plan(NamedTuple):
    backend: Backend
    job: Job
    route: Route
    others: tuple[Route, ...]  # all that fit in memory, quickest first
    offered: tuple[Rung, ...]  # the arithmetic that suits the dtype, cheapest first
    memory: float
    surveys: tuple[int, int]  # passes for weights and gaps, if there prove to be no gaps and if there are some

    @property
    def cached_bytes(self) -> int:
        return self.job.layout.card_bytes if self.job.cached else 0

    @property
    def bytes(self) -> float:
        return self.route.bytes + self.cached_bytes

    def rungs(self, route: Route, earlier_rows: int = 0) -> list[Rung]:
        """The arithmetic worth trying on that route, in order. A stream's chunk has rows before it."""
        job, speeds = self.job, self.backend.speeds
        length, order = job.layout.shape[route.axis] + earlier_rows, job.layout.shape[1 - route.axis]
        plain = [rung for rung in self.offered if not rung.run]
        if route.solver == "krylov":
            return plain
        # Near a square, the last components are too weak for float32, and its products would save little.
        if route.solver == "full" or (not job.by_share and job.components > 0.9 * order and length < 3 * order):
            return [FLOAT64]
        few_rows = not job.by_share and length < _ROWS_PER_COMPONENT * job.components
        arrives = not (job.layout.on_card or job.layout.remote)
        transfer_bound = arrives and job.layout.bytes / speeds.transfer > 2 * _float32_seconds(job, route, self.backend)
        # The audit multiplies a run again in finer arithmetic, so tensor cores save nothing on only a few.
        tensor = [rung for rung in self.offered if 0 < 2 * rung.run < job.layout.shape[route.axis]]
        tensor = [rung for rung in tensor if not (rung.bits and (few_rows or transfer_bound))]
        if not tensor:
            return plain
        # Every tensor-core rung has the same sums, so one failure is enough.
        return [tensor[0], FLOAT64] if speeds.has_fast_float64 else [tensor[0], FLOAT32, FLOAT64]

    def __str__(self) -> str:
        route, (least, most) = self.route, self.surveys
        count = round(route.passes) + least
        passes = f"{'about ' * (route.solver == 'krylov')}{count} pass{'es' * (count != 1)}"
        if most > least:
            passes += f" ({count + most - least} if there are gaps)"
        return (
            f"{route.solver} on {self.backend.name} in {self.rungs(route)[0].name}: "
            f"{passes} over blocks of {route.size:,} {'rows' if route.axis == ROWS else 'columns'}, "
            f"{route.lanes} at a time; peak working memory {format_bytes(self.bytes)}"
        )


def _float32_seconds(job: Job, route: Route, backend: Backend) -> float:
    length, order = job.layout.shape[route.axis], job.layout.shape[1 - route.axis]
    return 2 * length * order**2 / backend.speeds.float32


def repays_card(kind: jobs.Kind, cpu_seconds: float, stored_bytes: float, repeats: float = 1) -> bool:
    """A card repays its start-up and the transfer only if the CPU would take longer than both."""
    if repeats * cpu_seconds < jobs.LAUNCH_SECONDS:
        return False
    saved = cpu_seconds * _RATED_CORES / CPU.lanes() - stored_bytes / 1e10
    return saved > jobs.LAUNCH_SECONDS / 2 and repeats * saved > jobs.startup_seconds(kind)


def choose_backend(
    kind: jobs.Kind, source: Source, options: Options, cpu_seconds: float, repeats: float = 1
) -> Backend:
    repays = repays_card(kind, cpu_seconds, Layout.of(source).bytes, repeats)
    return source.workers(options.device, repays) or backends.choose(options.device, source.device, repays)


def budget(backend: Backend, options: Options, needed: float = math.inf) -> float:
    """Bytes of working memory. A job that needs little does not depend on what is free."""
    if options.memory is not None:
        return options.memory * options.memory_share
    if needed <= AMPLE:
        return AMPLE
    return CPU.free_memory() // 2 if backend is CPU else backend.free_memory() * 4 // 5


def refusal(needed: float, memory: float, options: Options, mend: str = "") -> BudgetError:
    if options.memory:
        needed, memory = needed / options.memory_share, options.memory
    limit = f"memory={format_bytes(memory)} is allowed" if options.memory else f"{format_bytes(memory)} can be spared"
    return BudgetError(
        f"This job needs {format_bytes(needed)} of working memory, but only {limit}. "
        f'Allow more with memory="{format_bytes(needed)}" (--memory on the command line){mend}.'
    )


def make_plan(source: Source, options: Options, wanted: Wanted, weighted: bool = False, repeats: float = 1) -> Plan:
    """`repeats` is how many such matrices the device is chosen for."""
    job = Job(Layout.of(source), wanted.count, wanted.share is not None, wanted.tol >= 1e-5)
    avoided = "krylov" if needs_spectrum(*source.shape) else None

    def every(job: Job, backend: Backend, memory: float) -> tuple[Route, ...]:
        return routes(job, Machine.of(backend, options.threads, memory))

    def allowed(job: Job, backend: Backend, memory: float) -> list[Route]:
        return [route for route in every(job, backend, memory) if options.solver in ("auto", route.solver)]

    def best(job: Job, backend: Backend, memory: float) -> Route:
        route = min(allowed(job, backend, math.inf), key=lambda route: route.solver == avoided)
        if route.bytes <= memory:  # Only otherwise does the plan depend on how much is free.
            return route
        return min(allowed(job, backend, memory), key=lambda route: (route.bytes > memory, route.solver == avoided))

    backend = choose_backend("fit", source, options, best(job, CPU, math.inf).seconds, repeats)
    copy = job.layout.card_bytes if _is_worth_caching(source, backend) else 0
    memory = budget(backend, options, 3 * best(job, backend, math.inf).bytes + copy)  # with room for the rungs above
    route = best(job, backend, memory)
    if route.bytes > memory:
        needed = min(route.bytes for route in allowed(job, backend, 0))
        if needed == math.inf:
            raise BudgetError(f'The matrix is too large for svd_solver="{options.solver}". Use "auto".')
        mend = ", or ask for fewer components" if options.solver == "auto" else ', or use svd_solver="auto"'
        raise refusal(needed, memory, options, mend)
    others = tuple(other for other in every(job, backend, memory) if other.bytes <= memory)
    if 0 < copy < memory:
        cached = best(job._replace(cached=True), backend, memory - copy)
        if cached.bytes + copy <= memory and cached.seconds <= 1.25 * route.seconds:
            job, route = job._replace(cached=True), cached
            others = tuple(other for other in every(job, backend, memory) if other.bytes <= memory)
    offered = _offered(backend, source, options, weighted) if job.float32 else (FLOAT64,)
    return Plan(backend, job, route, others, offered, memory, _surveys(source, options, weighted))


def _is_worth_caching(source: Source, backend: Backend) -> bool:
    """Whether each pass would have to copy or sort the blocks again."""
    on_card = backend.speeds.transfer < math.inf and not source.remote
    return on_card and (backend.name != f"cuda:{source.device}" or not source.canonical)


def _offered(backend: Backend, source: Source, options: Options, weighted: bool) -> tuple[Rung, ...]:
    """A rung of 16-bit blocks is exact only on values that are as they were stored, but for a shift."""
    as_stored = not weighted and options.scale is False
    rungs = backend.rungs(source.dtype if is_narrow(source.dtype) else F32)
    return tuple(rung for rung in rungs if as_stored or rung.dtype.itemsize >= 4)


def _surveys(source: Source, options: Options, weighted: bool) -> tuple[int, int]:
    missing = "raise" if is_whole(source.dtype) else options.missing
    if missing == "drop":
        return 1 + weighted, 2
    return (1, 1) if weighted or missing == "mean" else (0, 0)
