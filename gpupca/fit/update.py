"""Add a chunk of rows to the statistics of a stream, in the lowest precision that is safe for that chunk.

A chunk cannot be read again, so its products are kept only if one of two tests shows that no later rows can make their
error matter. Either the error is small beside the last wanted eigenvalue so far, which can only grow; or it is small in
every direction beside the chunk's own variance there. If both fail in every precision, its QR factor is kept instead.
"""

from dataclasses import replace

import numpy as np

from gpupca._types import Array, HostArray
from gpupca.backends.protocol import FLOAT64, Backend, Precision
from gpupca.error_model.summation import MIN_TAIL, divided, ratio_resolution
from gpupca.errors import PrecisionError
from gpupca.fit.plan import Plan, make_plan
from gpupca.fit.run import Escalation, Retries, cached_for, reader_for, uncached
from gpupca.fit.statistics import ErrorBounds, ScatterStatistics
from gpupca.options import Options, Problem, SampleSize
from gpupca.preprocess.means import fit_steps
from gpupca.preprocess.operator import RowOperator, Scatter
from gpupca.preprocess.steps import Preprocessing
from gpupca.solvers import qr
from gpupca.sources.base import Source

_TRACE_ERROR = 2.0**-45


def update(
    before: ScatterStatistics | None,
    chunk: Source,
    weights: HostArray | None,
    options: Options,
    mergeable: bool = False,
) -> ScatterStatistics | None:
    """`mergeable` says that the stream may yet be merged with others, which have errors of their own."""
    d = chunk.shape[1]
    is_count = options.n_components not in (None, "mle") and not options.variance_ratio
    k = min(int(options.n_components), d) if is_count else d
    tol = options.tolerance(np.result_type(before.dtype, chunk.dtype) if before else chunk.dtype)
    # Scaling comes last, but it must be known now that every column, however small, will count.
    preprocessing = Preprocessing(chunk.dtype, options.missing, scale=False if options.scale is False else np.ones(d))
    problem = Problem(preprocessing, SampleSize.of(chunk.shape, None), k, k, options.variance_ratio, tol)

    earlier_rows = before.size.n_rows if before else 0
    retries = Retries("fit", replace(options, solver="covariance_eigh"))
    while True:
        with retries:
            plan = make_plan(uncached(chunk), retries.options, problem, weights is not None, earlier_rows)
            retries.peak = plan.bytes
            precisions = [] if options.solver == "full" else _precisions(plan, before, chunk.shape[0])
            with plan.backend.active():
                past = before and before.on(plan.backend)
                own = _of_chunk(plan, cached_for(plan, chunk), weights, problem, precisions, past, mergeable)
                return past.merge(own) if past and own else own or before


def _precisions(plan: Plan, before: ScatterStatistics | None, n_rows: int) -> list[Precision]:
    """One that failed gets another chance each time that the rows double, since errors then count for less."""
    precisions = [attempt.precision for attempt in plan.attempts if attempt.route is plan.route]
    names = [precision.name for precision in precisions]
    if before and before.precision in names:
        has_doubled = before.size.n_rows.bit_length() < (before.size.n_rows + n_rows).bit_length()
        return precisions if has_doubled else precisions[names.index(before.precision) :]
    return precisions


def _of_chunk(
    plan: Plan,
    chunk: Source,
    weights: HostArray | None,
    problem: Problem,
    precisions: list[Precision],
    before: ScatterStatistics | None,
    mergeable: bool,
) -> ScatterStatistics | None:
    xp = plan.backend.xp
    reader = reader_for(plan, plan.route, chunk, None)
    steps, weights = fit_steps(reader, weights, problem.preprocessing.missing)
    size = SampleSize.of(chunk.shape, weights)
    if not size.n_samples:
        return None
    A = RowOperator(reader, problem.preprocessing, steps, size.n_samples, is_chunk=True)

    escalation = Escalation()
    for precision in (*precisions, None):
        with escalation:
            if precision:
                scatter = A.scatter(precision, before.size.n_rows if before else 0)
                matrix, moments, _ = scatter
                A = A.recentred(moments)
                r_factor = xp.zeros((0, A.dim))
                bounds = _bounds(A.backend, scatter, precision, problem, before, mergeable)
            else:
                r_factor, moments = A.r_factor(qr.tsqr, qr.merge)
                matrix = xp.zeros((A.dim, A.dim))
                bounds = ErrorBounds()
            names = (precision or FLOAT64).name, A.backend.name
            means = moments.shift, moments.offset
            return ScatterStatistics(size, *means, matrix, r_factor, bounds, chunk.dtype, problem.tol, *names)
        scatter = matrix = None  # type: ignore[assignment]  # They would take room from the next attempt.
    raise escalation.failure("Check the device.")


def _bounds(
    backend: Backend,
    scatter: Scatter,
    precision: Precision,
    problem: Problem,
    before: ScatterStatistics | None,
    mergeable: bool,
) -> ErrorBounds:
    """By the first of the two tests that the products pass. Each allows them half of the tolerance."""
    matrix, _, rounding = scatter
    tol = problem.tol
    past = before.bounds if before else ErrorBounds()
    if problem.preprocessing.scale is False:
        absolute, inputs = rounding.bounds(backend, matrix, backend.xp.ones(len(matrix)))
        needed = max((absolute + past.absolute) / tol, (2 * inputs / tol) ** 2)
        # A bound from another precision has not passed this one's test of the tail.
        last = past.last_eigenvalue if before and before.precision == precision.name else 0.0
        if last < needed:
            whole = matrix + before.scatter if before else matrix
            last = _last_eigenvalue_bound(backend, whole, problem, mergeable)
            if last >= needed and precision != FLOAT64 and _tail_is_lost(backend, whole, precision, problem):
                last = 0.0
        if last >= needed:
            return ErrorBounds(absolute=absolute, inputs=inputs, last_eigenvalue=last)

    of_sums, inputs = rounding.bounds(backend, matrix, rounding.norms)
    if not _eigenvalues_exceed(backend, matrix, rounding.norms, max(2 * of_sums / tol, (4 * inputs / tol) ** 2)):
        raise PrecisionError(f"{precision.name} products are not accurate enough for this chunk")
    return ErrorBounds(relative=tol / 2)


def _last_eigenvalue_bound(backend: Backend, scatter: Array, problem: Problem, mergeable: bool) -> float:
    d = len(scatter)
    k = problem.n_pairs
    total = float(scatter.trace())
    if problem.variance_ratio is not None:
        return (1 - problem.variance_ratio) * total / d
    if mergeable:
        # The mean of the eigenvalues from the k-th down adds up over streams. The k-th itself does not, since each
        # stream's may lie in another direction.
        above = float(backend.eigh(scatter, k)[0][:-1].sum())
        return (total * (1 - _TRACE_ERROR) - above) / (d - k + 1)
    return float(_ritz_values(backend, scatter, k)[0]) if 2 * k <= d else 0.0


def _tail_is_lost(backend: Backend, scatter: Array, precision: Precision, problem: Problem) -> bool:
    """Whether the variance beyond k, which sets the noise level and Q's limit, may be lost in the rounding."""
    # A ratio reaches so steep a fall only through components that each hold more than it leaves.
    k = problem.n_pairs if problem.variance_ratio is None else int(1 / (1 - problem.variance_ratio)) + 1
    total = float(scatter.trace())
    explained = _ritz_values(backend, scatter, min(k, len(scatter) - 1)).sum()
    return bool(total - explained < MIN_TAIL * ratio_resolution(precision) * total)


def _ritz_values(backend: Backend, scatter: Array, k: int) -> HostArray:
    """Lower bounds on the k leading eigenvalues, ascending, by two steps of subspace iteration."""
    if not k:
        return np.zeros(0)
    basis = backend.asarray(np.random.default_rng(0).standard_normal((len(scatter), k)))
    for _ in range(2):
        basis = backend.xp.linalg.qr(scatter @ basis)[0]
    return np.linalg.eigvalsh(backend.to_host(basis.T @ scatter @ basis))


def _eigenvalues_exceed(backend: Backend, matrix: Array, norms: Array, bound: float) -> bool:
    """Whether all are above `bound`, once the columns that vary are divided by their norms."""
    is_constant = norms == 0
    inverse = divided(1.0, norms)
    try:
        backend.cholesky(matrix * inverse * inverse[:, None] + backend.xp.diag(is_constant - bound * ~is_constant))
    except np.linalg.LinAlgError:
        return False
    return True
