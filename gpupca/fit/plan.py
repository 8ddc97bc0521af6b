"""Choose the device, the memory budget and every attempt that a fit may make, before any work."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from gpupca._types import F32, fits_float32, is_integer
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import FLOAT32, FLOAT64, Backend, Precision
from gpupca.errors import BudgetError, Hint, Message
from gpupca.model.conventions import needs_spectrum
from gpupca.options import Options, Problem, format_bytes
from gpupca.solvers import covariance, krylov, qr
from gpupca.solvers.base import Solver
from gpupca.solvers.costs import DeviceSpec, LanczosOptions, Route, Workload, routes
from gpupca.sources.base import ROWS, Source

_MIN_FLOAT32_TOL = 1e-5
_MAX_PASSES = 1000
_ROWS_PER_COMPONENT = 50  # With fewer, the rounding of values to TF32 does not average out to within 1e-4.
_FALLBACK_ROOM = 3  # times the first attempt's memory
_CACHING_SLACK = 1.25  # A route beside cached blocks may look this much slower, since a later attempt gains by them.
_DEFLATION_ROUNDS = 3  # expected; each costs a whole iteration


class Attempt(NamedTuple):
    route: Route
    precision: Precision
    solver: Solver
    only_if_stalled: bool = False  # whether it is of use only after an iteration that converged too slowly

    def __str__(self) -> str:
        return f"{self.route.solver} in {self.precision.name}"


class Plan(NamedTuple):
    backend: Backend
    attempts: tuple[Attempt, ...]  # in order; the first that is accurate enough ends the fit
    memory: float  # the budget
    cached_bytes: int  # of blocks that stay on the GPU after the first pass, or 0
    first_passes: tuple[int, int]  # for weights and missing values: if none proves to be missing, and if some do

    @property
    def route(self) -> Route:
        return self.attempts[0].route

    @property
    def bytes(self) -> float:
        return self.route.bytes + self.cached_bytes

    def __str__(self) -> str:
        route = self.route
        least, most = (round(route.passes) + extra for extra in self.first_passes)
        passes = f"{'about ' * (route.solver == 'krylov')}{least} pass{'es' * (least != 1)}"
        if most > least:
            passes += f" ({most} if there are missing values)"
        first = (
            f"{route.solver} on {self.backend.name} in {self.attempts[0].precision.name}: "
            f"{passes} over blocks of {route.block_size:,} {'rows' if route.axis == ROWS else 'columns'}, "
            f"{route.n_threads} at a time; peak working memory {format_bytes(self.bytes)}"
        )
        later = ", then ".join(map(str, self.attempts[1:]))
        return f"{first}\nif that falls short: {later}" if later else first


def choose_backend(
    kind: devices.JobKind, source: Source, options: Options, cpu_seconds: float, repeats: float = 1
) -> Backend:
    repays = devices.repays_gpu(kind, cpu_seconds, source.storage.bytes, repeats)
    return source.workers(options.device, repays) or devices.choose(options.device, source.device_id, repays)


def make_plan(
    source: Source, options: Options, problem: Problem, weighted: bool = False, earlier_rows: int = 0
) -> Plan:
    """A stream's chunk has `earlier_rows`, which are the best guess of how many are still to come."""
    by_ratio = problem.variance_ratio is not None
    workload = Workload(source.storage, problem.n_pairs, by_ratio, problem.tol >= _MIN_FLOAT32_TOL)
    repeats = 1 + earlier_rows / source.shape[0]
    backend = choose_backend("fit", source, options, _best_route(workload, CPU, options, math.inf).seconds, repeats)

    copy = workload.storage.gpu_bytes if _gains_by_caching(source, backend) else 0
    memory = options.budget(backend, _FALLBACK_ROOM * _best_route(workload, backend, options, math.inf).bytes + copy)
    route = _best_route(workload, backend, options, memory)
    if route.bytes > memory:
        raise _over_budget(workload, backend, options, memory)
    if 0 < copy < memory:
        cached = _best_route(workload._replace(cached=True), backend, options, memory - copy)
        if cached.bytes + copy <= memory and cached.seconds <= _CACHING_SLACK * route.seconds:
            workload = workload._replace(cached=True)
            route = cached

    offered = _offered_precisions(source, backend, options, weighted) if workload.float32 else [FLOAT64]
    every = routes(workload, DeviceSpec.of(backend, options.threads, memory))
    precisions = partial(_precisions, offered, workload, backend, earlier_rows)
    attempts = _attempts(route, [other for other in every if other.bytes <= memory], precisions, options)
    return Plan(backend, tuple(attempts), memory, copy * workload.cached, _first_passes(source, options, weighted))


def _allowed_routes(workload: Workload, backend: Backend, options: Options, memory: float) -> list[Route]:
    every = routes(workload, DeviceSpec.of(backend, options.threads, memory))
    return [route for route in every if options.solver in ("auto", route.solver)]


def _best_route(workload: Workload, backend: Backend, options: Options, memory: float) -> Route:
    """The quickest that fits, if any does."""
    avoided = "krylov" if needs_spectrum(*workload.storage.shape) else None
    route = min(_allowed_routes(workload, backend, options, math.inf), key=lambda route: route.solver == avoided)
    if route.bytes <= memory:  # Only otherwise does the plan depend on how much is free.
        return route
    within = _allowed_routes(workload, backend, options, memory)
    return min(within, key=lambda route: (route.bytes > memory, route.solver == avoided))


def _over_budget(workload: Workload, backend: Backend, options: Options, memory: float) -> BudgetError:
    needed = min(route.bytes for route in _allowed_routes(workload, backend, options, 0))
    if needed == math.inf:
        return BudgetError(Message("The matrix is too large for ", Hint("svd_solver", options.solver), '. Use "auto".'))
    if options.solver == "auto":
        return options.over_budget(needed, memory, ", or ask for fewer components")
    return options.over_budget(needed, memory, Message(", or use ", Hint("svd_solver", "auto")))


def _attempts(
    first: Route, fitting: list[Route], precisions: "partial[list[Precision]]", options: Options
) -> Iterator[Attempt]:
    """`fitting` has all the routes that fit in memory, quickest first."""
    direct = first
    if first.solver == "krylov":
        fallback = next((route for route in fitting if route.solver != "krylov"), None)
        iteration = _lanczos_options(first, fallback if options.solver == "auto" else None, options)
        for precision in precisions(first):
            yield Attempt(first, precision, partial(krylov.solve, options=iteration))
        direct = fallback or first
    if direct.solver in ("covariance_eigh", "gram"):
        for precision in precisions(direct):
            yield Attempt(direct, precision, covariance.solve, only_if_stalled=direct is not first)

    # Last come the two solvers that square nothing.
    by_qr, by_krylov = (next((r for r in (first, *fitting) if r.solver == name), None) for name in ("full", "krylov"))
    last = []
    if by_qr:
        last.append((0 if by_qr is first else by_qr.seconds, Attempt(by_qr, FLOAT64, qr.solve)))
    if by_krylov:
        solver = partial(krylov.solve_by_deflation, options=_lanczos_options(by_krylov, by_qr, options))
        last.append((_DEFLATION_ROUNDS * by_krylov.seconds, Attempt(by_krylov, FLOAT64, solver)))
    yield from (attempt for _, attempt in sorted(last, key=lambda entry: entry[0]))


def _lanczos_options(route: Route, fallback: Route | None, options: Options) -> LanczosOptions:
    """The iteration may take as long as the direct solver that would replace it."""
    steps = _MAX_PASSES
    if fallback:
        steps = min(int(route.passes * max(fallback.seconds / route.seconds, 1)), steps)
    return LanczosOptions(route.krylov_block, route.krylov_capacity, steps, fallback is not None, options.seed)


def _offered_precisions(source: Source, backend: Backend, options: Options, weighted: bool) -> list[Precision]:
    """Blocks of 16 bits are exact only for values that are as they were stored, but for a shift."""
    is_as_stored = not weighted and options.scale is False
    precisions = backend.precisions(source.dtype if fits_float32(source.dtype) else F32)
    return [precision for precision in precisions if is_as_stored or precision.dtype.itemsize >= 4]


def _precisions(
    offered: list[Precision], workload: Workload, backend: Backend, earlier_rows: int, route: Route
) -> list[Precision]:
    """Those worth trying on this route, in order."""
    storage = workload.storage
    length, dim = storage.sides(route.axis)
    k = 0 if workload.by_ratio else workload.n_components
    ordinary = [precision for precision in offered if not precision.run]
    if route.solver == "krylov":
        return ordinary
    if k > 0.9 * dim and length + earlier_rows < 3 * dim:
        return [FLOAT64]  # Near a square, the last components are too small for float32, which would save little.

    # The error model multiplies a run again in higher precision, so tensor cores save nothing on only a few.
    tensor = [precision for precision in offered if 0 < 2 * precision.run < length]
    float32_seconds = 2 * length * dim**2 / backend.speeds.float32
    is_uploaded = not (storage.on_gpu or storage.remote)
    is_transfer_bound = is_uploaded and storage.bytes / backend.speeds.transfer > 2 * float32_seconds
    if is_transfer_bound or length + earlier_rows < _ROWS_PER_COMPONENT * k:
        tensor = [precision for precision in tensor if not precision.bits]
    if not tensor:
        return ordinary
    # All tensor-core precisions add alike, so one failure is enough.
    return [tensor[0], FLOAT64] if backend.speeds.has_fast_float64 else [tensor[0], FLOAT32, FLOAT64]


def _gains_by_caching(source: Source, backend: Backend) -> bool:
    """Whether each pass would have to upload or sort the blocks again."""
    is_gpu = backend.speeds.transfer < math.inf and not source.remote
    return is_gpu and (backend.name != f"cuda:{source.device_id}" or not source.canonical)


def _first_passes(source: Source, options: Options, weighted: bool) -> tuple[int, int]:
    missing = "raise" if is_integer(source.dtype) else options.missing
    if missing == "drop":
        return 1 + weighted, 2
    return (1, 1) if weighted or missing == "mean" else (0, 0)
