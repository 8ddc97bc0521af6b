"""Choose the device, the memory budget and the route, before any work."""

import math
from typing import NamedTuple

from gpupca import backends
from gpupca.backends.base import FLOAT64, Backend, Rung
from gpupca.backends.cpu import CPU
from gpupca.engine.options import Options, format_bytes
from gpupca.errors import BudgetError
from gpupca.solvers.plan import Job, Layout, Machine, Route, routes
from gpupca.solvers.spectrum import Wanted
from gpupca.sources.base import ROWS, Source
from gpupca.sources.dtypes import F32, is_narrow

AMPLE = 2**27  # bytes that a job may take without asking what is free


class Plan(NamedTuple):
    backend: Backend
    route: Route
    others: tuple[Route, ...]  # all that fit in memory, quickest first
    rungs: tuple[Rung, ...]

    def __str__(self) -> str:
        route, first = self.route, FLOAT64 if self.route.solver == "full" else self.rungs[0]
        passes = f"{'about ' * (route.solver == 'krylov')}{route.passes:.0f} pass{'es' * (route.passes != 1)}"
        return (
            f"{route.solver} on {self.backend.name} in {first.name}: "
            f"{passes} over blocks of {route.size:,} {'rows' if route.axis == ROWS else 'columns'}, "
            f"{route.lanes} at a time; peak working memory {format_bytes(route.bytes)}"
        )


def repays_card(cpu_seconds: float, stored_bytes: float, repeats: float = 1) -> bool:
    """A card repays its start-up and the transfer only if the CPU would take longer than both."""
    return repeats * (cpu_seconds - stored_bytes / 1e10) > 0.5


def choose_backend(source: Source, options: Options, cpu_seconds: float, repeats: float = 1) -> Backend:
    repays = repays_card(cpu_seconds, Layout.of(source).bytes, repeats)
    return source.workers(options.device) or backends.choose(options.device, source.device, repays)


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


def make_plan(source: Source, options: Options, wanted: Wanted, repeats: float = 1) -> Plan:
    """`repeats` is how many such matrices the device is chosen for."""
    float32, named = wanted.tol >= 1e-5, options.solver != "auto"
    job = Job(Layout.of(source), wanted.count, wanted.share is not None, float32)

    def every(backend: Backend, memory: float) -> tuple[Route, ...]:
        return routes(job, Machine.of(backend, options.threads, memory))

    def allowed(backend: Backend, memory: float) -> list[Route]:
        return [route for route in every(backend, memory) if options.solver in ("auto", route.solver)]

    backend = choose_backend(source, options, allowed(CPU, math.inf)[0].seconds, repeats)
    route = allowed(backend, math.inf)[0]
    memory = budget(backend, options, 3 * route.bytes)  # with room for the rungs above
    if route.bytes > memory:  # Only then does the plan depend on how much is free.
        route = min(allowed(backend, memory), key=lambda route: (route.bytes > memory, route.seconds))
    if route.bytes > memory:
        needed = min(route.bytes for route in allowed(backend, 0))
        if needed == math.inf:
            raise BudgetError(f'The matrix is too large for svd_solver="{options.solver}". Use "auto".')
        raise refusal(
            needed, memory, options, ', or use svd_solver="auto"' if named else ", or ask for fewer components"
        )
    rungs = backend.rungs(source.dtype if is_narrow(source.dtype) else F32) if float32 else (FLOAT64,)
    return Plan(backend, route, tuple(other for other in every(backend, memory) if other.bytes <= memory), rungs)
