"""Hold a solver's answer to the promise, and make the model from one that keeps it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpupca.backends.base import FLOAT64, Array
from gpupca.backends.cpu import CPU
from gpupca.engine.options import Options
from gpupca.engine.request import Request
from gpupca.errors import PrecisionError
from gpupca.model import Model, Report, rules
from gpupca.solvers.spectrum import Spectrum
from gpupca.sources.dtypes import F32, F64, result_dtype
from gpupca.views.moments import Moments

AxesFinder = Callable[[Array, Array, int, np.dtype], Array]
_PIECE = 2**20  # values of a wide model that are worked on at once


class Answer(NamedTuple):
    axes: Array
    deviations: Array
    live: Array
    discarded: Array
    error: float


def judge(spectrum: Spectrum, moments: Moments, request: Request, find_axes: AxesFinder, coarse: bool) -> Answer:
    """Raise PrecisionError unless every component is within the promise or surely null.

    `coarse` says that the products were less than float64.
    """
    tol, root = request.wanted.tol, moments.freedom**0.5
    deviations, errors = spectrum.values / root, spectrum.errors / root
    allowed, magnitude = rules.allowed_error(deviations, tol), moments.magnitude

    def null_level(magnitudes: Array) -> Array:
        level = rules.null_level(np, deviations, magnitudes, moments.recipe.dtype, moments.count, len(magnitude))
        doubtful = ~((errors <= allowed) | (deviations + errors <= level))
        if doubtful.any():
            raise PrecisionError(f"component {doubtful.argmax() + 1} is too small beside the first for its rounding")
        return level

    leaves_some = len(deviations) < request.rank
    if coarse:
        _check_shares(spectrum, request.wanted.share, leaves_some)
    clear = deviations > null_level(magnitude.max())  # The most lenient level first: axes may cost a pass.
    found = int(np.count_nonzero(deviations > rules.FLOOR * deviations[:1]))
    count = request.components or max(len(deviations), 1)
    narrow = coarse and found and rules.float32_suffices(deviations[0], deviations[found - 1], 4 * tol)
    axes = find_axes(spectrum.vectors[:, :found], spectrum.values[:found], count, F32 if narrow else F64)

    live = np.zeros(count, bool)
    live[: len(clear)] = clear
    if not clear.all():
        own = axes[: len(clear)]
        lengths = np.einsum("ij,ij->i", own, own, dtype=F64) + 1e-300
        live[: len(clear)] = deviations > null_level(np.sqrt(np.einsum("ij,ij,j->i", own, own, magnitude**2) / lengths))
    kept = len(np.trim_zeros(live, "b")) if not live.all() else count
    error = tol * (errors[:kept] / allowed[:kept])[live[:kept]].max(initial=0.0)
    if spectrum.vectors.shape[0] != len(magnitude) or axes.dtype == F32:
        _orthonormalise(axes[:kept], tol, coarse)
    padded = np.zeros(count)
    padded[:kept] = deviations[:kept]
    _finish_axes(axes, kept, moments.energy == 0)
    return Answer(axes, padded, live, spectrum.rest / moments.freedom * (kept == count and leaves_some), float(error))


def _check_shares(spectrum: Spectrum, share: float | None, leaves_some: bool) -> None:
    """Float32 knows a share of the variance to about 1e-7, which must not decide k or be all that is left out."""
    held = np.cumsum(spectrum.values**2)
    total = held[-1:].sum() + spectrum.rest[0]
    if share is not None and (abs(held - share * total) < 2e-7 * total).any():
        raise PrecisionError("the fraction falls too near a boundary between components")
    if leaves_some and 0 < spectrum.rest[0] < 1e-5 * total:
        raise PrecisionError("the variance left out is too small to measure")


def _orthonormalise(axes: Array, tol: float, coarse: bool) -> None:
    """Axes found as A.T @ u / s show the real error of u in their overlaps. Weak ones lean towards strong ones."""
    overlaps = CPU.cross(axes.T, FLOAT64).astype(F64)
    skew = abs(overlaps - np.eye(len(axes))).max(initial=0.0)
    if not skew <= (tol if coarse else 0.1):
        raise PrecisionError("the axes are not orthonormal")
    if skew > max(tol / 100, 8 * np.finfo(axes.dtype).eps):
        mend = np.linalg.inv(np.linalg.cholesky(overlaps)).astype(axes.dtype)
        step = max(_PIECE // len(axes), 1)
        for start in range(0, axes.shape[1], step):
            axes[:, start : start + step] = mend @ axes[:, start : start + step]


def _finish_axes(axes: Array, kept: int, dead: Array) -> None:
    if dead.any():
        axes[:kept, dead] = 0
    if kept < len(axes):
        axes[kept:] = rules.null_axes(np, axes[:kept], len(axes) - kept)
    step = max(_PIECE // axes.shape[1], 1)
    for start in range(0, len(axes), step):
        axes[start : start + step] *= rules.signs(np, axes[start : start + step])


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
        mean=moments.mean,
        spread=spread,
        scale=None if scale is False else scale,
        count=moments.count,
        center=options.center,
        whiten=options.whiten,
        whiten_epsilon=float(options.whiten_epsilon),
        missing=options.missing,
        dtype=result_dtype(dtype),
        tol=options.tolerance(dtype),
        feature_names=names,
        report=report,
    )
