"""The figures that need only the model."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gpupca._types import HostArray
from gpupca.model import Model
from gpupca.plot.common import (
    BLUE,
    GREY,
    LITERAL,
    MAX_STEPS,
    RED,
    binned_ranges,
    component_title,
    feature_name,
    index_of,
    model_of,
    require_count,
    shown,
    styled_axes,
)

Kind: TypeAlias = Literal["auto", "bars", "line"]


def scree(pca: Any, *, ax: Axes | None = None) -> Axes:
    """Each component's fraction of the total variance, and their cumulative sum."""
    model = model_of(pca)
    ax = styled_axes(ax)
    k = model.n_components
    ratios = model.ratios
    numbers = np.arange(1, k + 1)
    edges = np.arange(k + 1) + 0.5
    few = k <= 60
    each = ax.bar(numbers, ratios, color=BLUE) if few else ax.stairs(ratios, edges, fill=True, color=BLUE, lw=0.6)
    cumulative = ax.plot(numbers, ratios.cumsum(), color=RED, marker="o" * few, markersize=3.5, clip_on=False)
    ax.set(xlabel="Component", ylabel="Share of the variance", xlim=(0.3 - k / 100, max(k, 3) + 0.7), ylim=(0, None))
    ax.set_ylim(top=1 if ratios.sum() > 0.5 else 1.2 * ratios.sum() or 1)
    ticks = np.asarray(MaxNLocator(10, integer=True, steps=[1, 2, 5, 10]).tick_values(0, k))
    ax.set_xticks([1, *ticks[(ticks > 1) & (ticks <= k)]])
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.grid(axis="y", alpha=0.3)
    ax.set_axisbelow(True)
    names = ["Each component", "Cumulative"]
    ax.legend([each, *cumulative], names, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    return ax


def loadings(pca: Any, component: int = 1, *, top: int = 15, kind: Kind = "auto", ax: Axes | None = None) -> Axes:
    """One component's loadings (weights times its std): "bars" for the `top` largest, or a "line" through all.

    "auto" draws a line where there are more than `top` features and they are unnamed, or named by ordered numbers.
    """
    model = model_of(pca)
    index = index_of(model, component)
    d = model.n_features
    require_count("top", top)
    if kind not in get_args(Kind):
        raise ValueError(f'kind must be "auto", "bars" or "line", not {kind!r}.')
    ax = styled_axes(ax)
    values = model.components[index] * model.component_std[index]
    positions = _positions(model)
    title = component_title(model, index)
    if kind == "line" or (kind == "auto" and d > top and (positions is not None or not model.feature_names)):
        _profile(ax, np.arange(1, d + 1) if positions is None else positions, values)
    else:
        chosen = np.argsort(-abs(values), kind="stable")[:top]
        chosen = chosen[np.argsort(values[chosen], kind="stable")]
        ax.barh(range(len(chosen)), values[chosen], color=np.where(values[chosen] < 0, BLUE, RED).tolist())
        ax.set_yticks(range(len(chosen)), [shown(feature_name(model, j)) for j in chosen], **LITERAL)
        ax.axvline(0, color=GREY, linewidth=0.8)
        ax.spines["left"].set_visible(False)
        ax.tick_params(axis="y", length=0)
        ax.locator_params(axis="x", nbins=5)
        ax.set(xlabel="Loading", ymargin=0.02)
        title += f": largest {top} of {d:,}" * (d > top)
    ax.set_title(title, loc="left", fontsize="medium")
    return ax


def _positions(model: Model) -> HostArray | None:
    """The features' names as numbers, if they are in order, as wavelengths are."""
    with contextlib.suppress(ValueError):
        numbers = np.array([float(name) for name in model.feature_names or ()])
        if len(numbers) and np.isfinite(numbers).all() and len(np.unique(np.sign(np.diff(numbers)))) == 1:
            return numbers
    return None


def _profile(ax: Axes, positions: HostArray, values: HostArray) -> None:
    d = len(values)
    if d <= 4 * MAX_STEPS:
        ax.plot(positions, values, color=BLUE, linewidth=0.9)
    else:
        at, low, _, high = binned_ranges([(slice(0, d), values)], d)
        ax.fill_between(positions[at.astype(int)], low, high, color=BLUE, linewidth=0.5)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.locator_params(axis="x", nbins=6)
    ax.set(xlabel="Feature", ylabel="Loading", xmargin=0.01)


def images(
    pca: Any, shape: Sequence[int] | None = None, *, count: int = 12, columns: int = 4, ax: Axes | None = None
) -> Axes:
    """The first `count` components as pictures, each on its own scale: red is positive and blue negative.

    shape: (height, width), square by default; or with 1 or 3 colour channels first or last, when mid-grey is zero.
    """
    model = model_of(pca)
    require_count("count", count)
    require_count("columns", columns)
    shape = (math.isqrt(model.n_features),) * 2 if shape is None else tuple(shape)
    if math.prod(shape) != model.n_features or not is_picture(shape):
        raise ValueError(
            f"The model's {model.n_features:,} features make no picture of shape {shape}. "
            "Give shape=(height, width), or with 3 colour channels before or after those."
        )
    ax = styled_axes(ax)
    for index, component in enumerate(model.components[:count]):
        picture = _upright(component.reshape(shape)) / abs(component).max()
        height = picture.shape[0] / picture.shape[1]
        row, column = divmod(index, columns)
        left, upper = 1.08 * column, (height + 0.26) * row
        extent = left, left + 1, upper + height, upper
        smoothing = "none" if max(shape) <= 128 else "antialiased"
        ax.imshow((picture + 1) / 2, cmap="RdBu_r", vmin=0, vmax=1, extent=extent, interpolation=smoothing)
        ax.text(left, upper - 0.04, component_title(model, index), va="bottom", fontsize="small")
    ax.set(xlim=(0, 1.08 * min(index + 1, columns) - 0.08), ylim=(upper + height, -0.2))
    ax.set_axis_off()
    return ax


def is_picture(shape: Sequence[int]) -> bool:
    return min(shape, default=0) > 0 and (len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3})))


def _upright(picture: HostArray) -> HostArray:
    """(height, width) or (height, width, 3)."""
    if picture.ndim == 3 and picture.shape[2] not in (1, 3):
        picture = np.moveaxis(picture, 0, 2)
    return picture[..., 0] if picture.shape[2:] == (1,) else picture
