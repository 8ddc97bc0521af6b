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

AMPLE = 2**26  # bytes that a job may take without asking what is free


class Plan(NamedTuple):
    backend: Backend
    route: Route
    others: tuple[Route, ...]  # all that fit in memory, quickest first
    rungs: tuple[Rung, ...]

    def __str__(self) -> str:
        route = self.route
        passes = f"{'about ' * (route.solver == 'krylov')}{route.passes:.0f} pass{'es' * (route.passes != 1)}"
        return (
            f"{route.solver} on {self.backend.name} in {FLOAT64.name if route.solver == 'full' else self.rungs[0].name}: "
            f"{passes} over blocks of {route.size:,} {'rows' if route.axis == ROWS else 'columns'}, "
            f"{route.lanes} at a time; peak working memory {format_bytes(route.bytes)}"
        )


def choose_backend(source: Source, options: Options, cpu_seconds: float) -> Backend:
    """A card repays its start-up and the transfer only if the CPU would take longer than both."""
    return backends.choose(options.device, source.device, cpu_seconds > 0.5 + Layout.of(source).bytes / 1e10)


def budget(backend: Backend, options: Options, needed: float = math.inf) -> float:
    """Bytes of working memory. A job that needs little does not depend on what is free."""
    if options.memory is not None:
        return options.memory
    if needed <= AMPLE:
        return AMPLE
    return CPU.free_memory() // 2 if backend is CPU else backend.free_memory() * 4 // 5


def refusal(needed: float, memory: float, options: Options, mend: str = "") -> BudgetError:
    limit = f"memory={format_bytes(memory)} is allowed" if options.memory else f"{format_bytes(memory)} can be spared"
    return BudgetError(
        f"This job needs {format_bytes(needed)} of working memory, but only {limit}. "
        f'Allow more with memory="{format_bytes(needed)}" (--memory on the command line){mend}.'
    )


def make_plan(source: Source, options: Options, wanted: Wanted, solvers: tuple[str, ...] = ()) -> Plan:
    """`solvers` narrows the choice where the options leave it open."""
    if options.solver != "auto":
        solvers = (options.solver,)
    float32 = wanted.tol >= 1e-5
    job = Job(Layout.of(source), wanted.count, wanted.share is not None, float32)

    def candidates(backend: Backend, memory: float) -> list[Route]:
        every = routes(job, Machine.of(backend, options.threads, memory))
        return sorted(every, key=lambda route: route.solver not in solvers) if solvers else list(every)

    ample = candidates(CPU, math.inf)
    backend = choose_backend(source, options, ample[0].seconds)
    if backend is not CPU:
        ample = candidates(backend, math.inf)
    memory = budget(backend, options, 8 * ample[0].bytes)  # with room for the rungs above
    fitting = [route for route in candidates(backend, memory) if route.bytes <= memory]
    if ample[0].bytes <= memory:  # Then the plan does not depend on how much is free.
        fitting.insert(0, ample[0])
    if not fitting or (solvers and fitting[0].solver not in solvers):
        needed = min(route.bytes for route in candidates(backend, 0) if not solvers or route.solver in solvers)
        if needed == math.inf:
            raise BudgetError(f'The matrix is too large for svd_solver="{options.solver}". Use "auto".')
        raise refusal(
            needed,
            memory,
            options,
            ', or use svd_solver="auto"' if solvers else ", or ask for fewer components",
        )
    rungs = backend.rungs(source.dtype if is_narrow(source.dtype) else F32) if float32 else (FLOAT64,)
    return Plan(backend, fitting[0], tuple(sorted(fitting, key=lambda route: route.seconds)), rungs)
