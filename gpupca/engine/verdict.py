"""Hold a solver's answer to the promise, and make the model from one that keeps it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpupca.backends.base import FLOAT64, Array, Rung
from gpupca.engine.axes import finish, orthonormalise
from gpupca.engine.options import Options
from gpupca.engine.request import Request, Size
from gpupca.errors import PrecisionError
from gpupca.model import Model, Report, rules
from gpupca.solvers.rounding import LEAST_REST, resolution
from gpupca.solvers.spectrum import Spectrum
from gpupca.sources.dtypes import F32, F64, result_dtype
from gpupca.views.moments import Moments

AxesFinder = Callable[[Array, Array, int, np.dtype], Array]


class Answer(NamedTuple):
    axes: Array
    deviations: Array
    live: Array
    discarded: Array
    discarded_variances: Array | None
    size: Size
    error: float


def judge(spectrum: Spectrum, moments: Moments, request: Request, find_axes: AxesFinder, rung: Rung) -> Answer:
    """Raise PrecisionError unless every component is within the promise or surely null."""
    coarse = rung != FLOAT64
    tol, root = request.wanted.tol, moments.freedom**0.5
    deviations, errors = spectrum.values / root, spectrum.errors / root
    allowed, magnitude = rules.allowed_error(deviations, tol), moments.magnitude

    def null_level(magnitudes: Array) -> Array:
        return rules.null_level(np, deviations, magnitudes, moments.recipe.dtype, moments.count, len(magnitude))

    def require(passes: Array) -> None:
        if not passes.all():
            raise PrecisionError(f"component {passes.argmin() + 1} is too small beside the first for its rounding")

    leaves_some = len(deviations) < request.rank
    if coarse:
        _check_shares(spectrum, request.wanted.share, leaves_some, resolution(rung))
    level = null_level(magnitude.max())  # The most lenient level first: axes may cost a pass.
    require((errors <= allowed) | (deviations + errors <= level))
    found = int(np.count_nonzero(deviations > rules.FLOOR * deviations[:1]))
    narrow = coarse and found and rules.float32_suffices(deviations[0], deviations[found - 1], 4 * tol)
    count = request.components or max(len(deviations), 1)
    axes = find_axes(spectrum.vectors[:, :found], spectrum.values[:found], count, F32 if narrow else F64)

    if (deviations <= level).any():
        own = axes[: len(deviations)]
        lengths = np.einsum("ij,ij->i", own, own, dtype=F64) + 1e-300
        level = null_level(np.sqrt(np.einsum("ij,ij,j->i", own, own, magnitude**2) / lengths))
    discarded = spectrum.rest / moments.freedom * leaves_some
    shown = rules.shown(np, deviations, level, (deviations**2).sum() + discarded[0], tol)
    require((errors <= allowed) | ((deviations + errors <= level) & ~shown))

    kept = int(shown.sum())
    if spectrum.vectors.shape[0] != len(magnitude) or axes.dtype == F32:
        orthonormalise(axes[:kept], tol, coarse)
    axes = axes[: request.components or max(kept, 1)]
    finish(axes, kept, moments.energy == 0)
    padded, live = np.zeros(len(axes)), np.zeros(len(axes), bool)
    padded[:kept], live[:kept] = deviations[:kept], (deviations > level)[:kept]
    error = float(tol * (errors[:kept] / allowed[:kept]).max(initial=0.0))
    if not (kept and leaves_some):
        return Answer(axes, padded, live, np.zeros(3), np.zeros(0), request.size, error)
    tail = None if spectrum.tail is None else spectrum.tail[: request.rank - len(deviations)] / moments.freedom
    return Answer(axes, padded, live, discarded, tail, request.size, error)


def _check_shares(spectrum: Spectrum, share: float | None, leaves_some: bool, error: float) -> None:
    """The error in a share of the variance must not decide k or be all that is left out."""
    held = np.cumsum(spectrum.values**2)
    total = held[-1:].sum() + spectrum.rest[0]
    if share is not None and (abs(held - share * total) < error * total).any():
        raise PrecisionError("the fraction falls too near a boundary between components")
    if leaves_some and 0 < spectrum.rest[0] < LEAST_REST * error * total:
        raise PrecisionError("the variance left out is too small to measure")


def make_model(
    answer: Answer, moments: Moments, options: Options, names: tuple[str, ...] | None, report: Report
) -> Model:
    spread, scale = moments.deviation, options.scale
    if scale is True:
        scale = np.where(moments.factor != 0, spread, 1.0)
    dtype = moments.recipe.dtype
    return Model(
        axes=answer.axes,
        deviations=answer.deviations,
        live=answer.live,
        discarded=answer.discarded,
        discarded_variances=answer.discarded_variances,
        mean=moments.mean,
        spread=spread,
        scale=None if scale is False else scale,
        count=moments.count,
        rows=answer.size.rows,
        effective_rows=answer.size.rows * answer.size.evenness,
        center=options.center,
        whiten=options.whiten,
        whiten_epsilon=float(options.whiten_epsilon),
        missing=options.missing,
        dtype=result_dtype(dtype),
        tol=options.tolerance(dtype),
        feature_names=names,
        report=report,
    )
