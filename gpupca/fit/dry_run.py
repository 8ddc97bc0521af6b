"""Say what a fit would do, and with how much memory."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from gpupca._types import DType
from gpupca.errors import PrecisionError, TooManyComponents
from gpupca.fit import small
from gpupca.fit.incremental import IncrementalFit
from gpupca.fit.plan import Plan, make_plan
from gpupca.fit.run import fit_if_small, run_plan
from gpupca.options import Options, SampleSize, format_bytes
from gpupca.solvers import krylov
from gpupca.solvers.costs import LanczosOptions
from gpupca.sources.base import Source
from gpupca.sources.dense import ArraySource

_TRIAL_STEPS = 6  # The iteration is given twice as many.


def describe(source: Source, options: Options) -> str:
    if model := fit_if_small(source, options):
        memory = format_bytes(small.BYTES_PER_VALUE * math.prod(source.shape))
        return f"{model.report.solver} on cpu in {model.report.precision}: 1 pass; peak working memory {memory}"
    plan = _plan(source, options)
    if options.variance_ratio and all(attempt.route.solver == "krylov" for attempt in plan.attempts):
        _check_ratio(plan, source, options)
    return str(plan)


def describe_stream(shape: tuple[int, int], dtype: DType, options: Options) -> str:
    """For rows that come once, in order."""
    outline = np.broadcast_to(np.zeros((), dtype), shape)  # It takes no memory.
    source = ArraySource(outline)
    started = IncrementalFit(replace(options, progress=False)).add(outline[:1])
    if started.keeps_rows:
        return f"gather the rows, in memory or in a temporary file; then {_plan(source, options)}"
    if shape[0] < started.batch_rows(source):
        return str(_plan(source, options))
    plan = _plan(source, replace(options, solver="covariance_eigh" if options.solver == "auto" else options.solver))
    direct = tuple(attempt for attempt in plan.attempts if attempt.route.solver != "krylov")
    return str(plan._replace(attempts=direct, first_passes=(0, 0)))  # All passes over a batch are made in memory.


def _plan(source: Source, options: Options) -> Plan:
    return make_plan(source, options, options.problem(source.dtype, SampleSize.of(source.shape, None)))


def _check_ratio(plan: Plan, source: Source, options: Options) -> None:
    """Raise now if a few passes show that the iteration will not reach its variance ratio."""
    brief = LanczosOptions(plan.route.krylov_block, plan.route.krylov_capacity, _TRIAL_STEPS, seed=options.seed)
    trial = plan.attempts[0]._replace(solver=partial(krylov.solve, options=brief))
    try:
        with plan.backend.active(), np.errstate(all="ignore"):
            run_plan(plan._replace(attempts=(trial,)), source, options, None, None)
    except TooManyComponents:
        raise
    except PrecisionError:
        return  # The fit has more passes and higher precision to try.
