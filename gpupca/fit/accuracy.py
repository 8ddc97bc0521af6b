"""Hold a solver's result to the accuracy promise, and make the model from one that keeps it. See docs/accuracy.md."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpupca._types import F32, F64, Array, DType, HostArray, result_dtype
from gpupca.backends.protocol import FLOAT64, Precision
from gpupca.error_model.summation import MIN_TAIL, ratio_resolution
from gpupca.errors import PrecisionError
from gpupca.fit.components import complete, orthonormalise
from gpupca.model import Model, Report, conventions
from gpupca.options import Options, Problem
from gpupca.preprocess.moments import Moments
from gpupca.solvers.base import Spectrum

FindComponents = Callable[[Moments, Array, HostArray, int, DType], HostArray]  # as `CenteredOperator.components`
_SIGN_BLOCK = 2**17  # values at a time, since wide components may fill most of memory


class Components(NamedTuple):
    """As the fields of `Model`."""

    components: HostArray
    component_std: HostArray
    is_nonnull: HostArray
    tail_norms: HostArray
    tail_variances: HostArray | None
    error: float  # of the worst component, relative to its standard deviation


def is_accurate(std: Array, error: Array, null_level: Array, is_reported: Array, tol: float) -> Array:
    """(..., k): whether each component is within tolerance, or is certainly null and so will be reported as 0."""
    within_tolerance = error <= conventions.allowed_error(std, tol)
    certainly_null = (std + error <= null_level) & ~is_reported
    return within_tolerance | certainly_null


def check_accuracy(
    spectrum: Spectrum, moments: Moments, problem: Problem, precision: Precision, find_components: FindComponents
) -> Components:
    """Raise PrecisionError unless every component is accurate."""
    tol = problem.tol
    std = spectrum.values / moments.dof**0.5
    errors = spectrum.errors / moments.dof**0.5
    rms = moments.rms
    low_precision = precision != FLOAT64
    has_tail = len(std) < problem.max_rank

    def null_level(rms_along: Array) -> HostArray:
        dtype = moments.preprocessing.storage_dtype
        return conventions.null_level(np, std, rms_along, dtype, moments.n_samples, len(rms))

    def require_accuracy(level: HostArray, is_reported: HostArray) -> None:
        accurate = is_accurate(std, errors, level, is_reported, tol)
        if not accurate.all():
            raise PrecisionError(f"the estimated error of component {accurate.argmin() + 1} is above the tolerance")

    if low_precision:
        _check_ratios(spectrum, problem.variance_ratio, has_tail, ratio_resolution(precision))
    level = null_level(rms.max())  # The most lenient level comes first, since the components may cost a pass.
    require_accuracy(level, np.zeros(len(std), bool))

    n_found = int(np.count_nonzero(std > conventions.FLOOR * std[:1]))
    narrow = low_precision and n_found and conventions.float32_suffices(std[0], std[n_found - 1], 4 * tol)
    k = problem.n_components or max(len(std), 1)
    vectors = spectrum.vectors[:, :n_found]
    components = find_components(moments, vectors, spectrum.values[:n_found], k, F32 if narrow else F64)
    if (std <= level).any():
        level = null_level(_rms_along(components[: len(std)], rms))
    tail_norms = spectrum.tail_norms / moments.dof * has_tail
    is_reported = conventions.is_reported(np, std, level, (std**2).sum() + tail_norms[0], tol)
    require_accuracy(level, is_reported)

    n_reported = int(is_reported.sum())
    if len(vectors) != len(rms) or components.dtype == F32:  # They were found as A @ v / s.
        orthonormalise(components[:n_reported], tol, low_precision)
    components = components[: problem.n_components or max(n_reported, 1)]
    _apply_conventions(components, n_reported, moments.sum_squares == 0)

    padding = 0, len(components) - n_reported
    error = float(tol * (errors / conventions.allowed_error(std, tol))[:n_reported].max(initial=0.0))
    tail = None if spectrum.tail is None else spectrum.tail[: problem.max_rank - len(std)] / moments.dof
    if not (n_reported and has_tail):
        tail_norms = np.zeros(3)
        tail = np.zeros(0)
    is_nonnull = np.pad((std > level)[:n_reported], padding)
    return Components(components, np.pad(std[:n_reported], padding), is_nonnull, tail_norms, tail, error)


def _rms_along(components: HostArray, rms: HostArray) -> HostArray:
    """The root mean square of the stored values that each component is made of."""
    squared_lengths = np.einsum("ij,ij->i", components, components, dtype=F64) + 1e-300
    return np.sqrt(np.einsum("ij,ij,j->i", components, components, rms**2) / squared_lengths)


def _check_ratios(spectrum: Spectrum, ratio: float | None, has_tail: bool, resolution: float) -> None:
    """The error in a ratio of the variance must not decide k, or be all that is left out."""
    explained = np.cumsum(spectrum.values**2)
    tail = spectrum.tail_norms[0]
    total = explained[-1:].sum() + tail
    if ratio is not None and (abs(explained - ratio * total) < resolution * total).any():
        raise PrecisionError("the fraction falls too near a boundary between components")
    if has_tail and 0 < tail < MIN_TAIL * resolution * total:
        raise PrecisionError("the variance left out is too small to measure")


def _apply_conventions(components: HostArray, n_reported: int, is_constant: HostArray) -> None:
    """In place: zeros in the constant columns, the fixed null components after `n_reported`, and every sign."""
    if is_constant.any():
        components[:n_reported, is_constant] = 0
    if n_reported < len(components):
        complete(components, n_reported)
    step = max(_SIGN_BLOCK // components.shape[1], 1)
    for start in range(0, len(components), step):
        components[start : start + step] *= conventions.signs(np, components[start : start + step])


def make_model(
    found: Components, moments: Moments, problem: Problem, options: Options, names: Sequence[str] | None, report: Report
) -> Model:
    return Model(
        components=found.components,
        component_std=found.component_std,
        is_nonnull=found.is_nonnull,
        tail_norms=found.tail_norms,
        tail_variances=found.tail_variances,
        preprocessing=moments.fitted(),
        n_samples=moments.n_samples,
        n_rows=problem.size.n_rows,
        effective_rows=problem.size.n_rows * problem.size.evenness,
        whiten=options.whiten,
        whiten_epsilon=float(options.whiten_epsilon),
        dtype=result_dtype(problem.preprocessing.storage_dtype),
        tol=problem.tol,
        feature_names=None if names is None else tuple(names),
        report=report,
    )
