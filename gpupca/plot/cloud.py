"""Rows as points in a plane: one mark each while they are few, and a grid of counts beyond that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from gpupca._types import Array
from gpupca.model import Model, conventions
from gpupca.plot.colours import Colouring, colour_bar
from gpupca.plot.inputs import blocks
from gpupca.plot.naming import Names
from gpupca.plot.style import BLUE, GREY, RED, component_title, counted, feature_name
from gpupca.sources.base import Source

MOST_MARKS, MOST_NAMES = 20_000, 100
_DENSITY = LinearSegmentedColormap.from_list("density", ["#a9c6e8", BLUE, "#1b2a49", "#b0356b", "#fbc54a"])


@dataclass(frozen=True)
class Cloud:
    """Plain scores, with the colour and the name of each row."""

    model: Model
    scores: Source
    columns: dict[int, int]  # for each component to draw, by its index: its column in `scores`
    colouring: Colouring | None = None
    codes: Callable[[slice], Array] | None = None  # of those rows, as the colouring encodes them
    names: Sequence[object] | None = None

    def sweep(self, gain: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Blocks of x, y and code. With one component, x is the row's number."""
        for span, block in blocks(self.scores):
            *x, y = (block[:, column] * gain[index] for index, column in self.columns.items())
            rows = np.arange(span.start + 1.0, span.stop + 1)
            yield x[0] if x else rows, y, self.codes(span) if self.codes else np.zeros(len(y))


def draw_scores(ax: Axes, cloud: Cloud) -> None:
    model = cloud.model
    _draw(ax, cloud, model.whitening_scale if model.whiten else np.ones(model.n_components), Names(ax))
    *x, y = (component_title(model, index) + ", whitened" * bool(model.whiten) for index in cloud.columns)
    ax.set(xlabel=x[0] if x else "Row", ylabel=y)


def draw_biplot(ax: Axes, cloud: Cloud, top: int) -> None:
    """Gabriel's: a point times an arrow is that row's prepared value of that feature, as two components hold it."""
    model, pair, names = cloud.model, list(cloud.columns), Names(ax)
    _draw(ax, cloud, conventions.whitening_scale(model.component_std, model.is_nonnull, 0.0), names)
    chosen = np.argsort(-np.hypot(*model.components[pair]), kind="stable")[:top]
    arrows = model.components[pair][:, chosen].T * model.component_std[pair]
    corners = ax.dataLim.get_points()
    stretch = 0.8 * abs(corners[np.isfinite(corners)]).max(initial=1) / (np.hypot(*arrows.T).max() or 1)
    tips = stretch * arrows
    ax.quiver(*0 * tips.T, *tips.T, angles="xy", scale_units="xy", scale=1, color=RED, width=0.003, zorder=4)
    backing = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5}
    names.add(tips, [feature_name(model, j) for j in chosen], color=RED, fontsize="small", bbox=backing)
    ax.update_datalim([*tips * 1.2, (-1, -1), (1, 1)])
    ax.autoscale()
    ax.set_aspect("equal", adjustable="datalim")
    x, y = (f"{component_title(model, index)}, in standard deviations" for index in pair)
    ax.set(xlabel=x, ylabel=y)
    ruler = ax.secondary_xaxis(
        "top", functions=(lambda at: np.divide(at, stretch), lambda at: np.multiply(at, stretch))
    )
    ruler.set_xlabel("Loading (the same scale on both axes)")
    ruler.set_color(RED)


def _draw(ax: Axes, cloud: Cloud, gain: Array, names: Names) -> None:
    n = cloud.scores.shape[0]
    if n <= MOST_MARKS:
        x, y, codes = map(np.concatenate, zip(*cloud.sweep(gain), strict=True))
        kept = np.isfinite(y)
        _marks(ax, x[kept], y[kept], codes[kept], cloud.colouring)
        if cloud.names is not None:
            names.add(np.column_stack([x, y]), cloud.names, fontsize="small", alpha=0.8)
            ax.margins(0.08)
        gaps, outside = n - int(kept.sum()), 0
    else:
        gaps, outside = _grid(ax, cloud, gain)
    if cloud.colouring:
        cloud.colouring.explain(ax)
    for line in (ax.axhline, ax.axvline)[: len(cloud.columns)]:
        line(0, color=GREY, linewidth=0.5, alpha=0.6, zorder=-1)
    left_out = {"with gaps": gaps, "far outside the view": outside}
    if notes := [f"{counted(count, 'row')} {why}" for why, count in left_out.items() if count]:
        ax.text(0.01, 0.01, f"Not shown: {'; '.join(notes)}", transform=ax.transAxes, fontsize="small", color=RED)


def _marks(ax: Axes, x: Array, y: Array, codes: Array, colouring: Colouring | None) -> None:
    n = max(len(x), 1)
    order = np.random.default_rng(0).permutation(len(x))  # In a sorted file the last group would cover the rest.
    if colouring:
        order = order[np.argsort(~colouring.plain(codes[order]), kind="stable")]
    ax.scatter(
        x[order],
        y[order],
        s=np.clip(350 / n**0.5, 3, 22),
        color=colouring.colours(codes[order]) if colouring else BLUE,
        alpha=0.9 if n < 2000 else 0.7 if colouring else 0.4,
        linewidths=0,
        rasterized=n > 1000,
    )


def _view(cloud: Cloud, gain: Array) -> Array:
    """(2, 2): the lower and the upper corner. It holds every row, unless a few would shrink the rest to a dot."""
    low, high, samples = np.full(2, np.inf), np.full(2, -np.inf), []
    rng, share = np.random.default_rng(0), MOST_MARKS / cloud.scores.shape[0]
    for x, y, _ in cloud.sweep(gain):
        low, high = (
            np.fmin(low, [np.fmin.reduce(x), np.fmin.reduce(y)]),
            np.fmax(high, [np.fmax.reduce(x), np.fmax.reduce(y)]),
        )
        rows = rng.integers(len(x), size=int(share * len(x)) + 1)
        samples.append(np.column_stack([x[rows], y[rows]]))
    sample = np.concatenate(samples)
    if not len(sample := sample[np.isfinite(sample[:, 1])]):
        return np.nan_to_num([low - 1, high + 1], posinf=-1, neginf=1)
    first, last = np.quantile(sample, [0.001, 0.999], axis=0)
    reach = np.where(last > first, 2 * (last - first), np.inf)
    low, high = (
        np.where(low < first - reach, first - reach / 4, low),
        np.where(high > last + reach, last + reach / 4, high),
    )
    margin = np.where(high > low, 0.02 * (high - low), np.maximum(abs(high), 1))
    return np.array([low - margin, high + margin])


def _grid(ax: Axes, cloud: Cloud, gain: Array) -> tuple[int, int]:
    """Each cell takes the colour of one of its rows, drawn at random. Returns the rows with gaps, and out of view."""
    n, colouring, rng = cloud.scores.shape[0], cloud.colouring, np.random.default_rng(0)
    side, (low, high), gaps = int(np.clip(n**0.5 * 0.8, 150, 280)), _view(cloud, gain), 0
    counts, best, drawn = np.zeros(side**2, np.int64), np.full(side**2, -np.inf), np.zeros(side**2)
    for x, y, codes in cloud.sweep(gain):
        gaps += int(np.isnan(y).sum())
        across, up = ((values - low[i]) * (side / (high[i] - low[i])) for i, values in enumerate((x, y)))
        inside = (across >= 0) & (across < side) & (up >= 0) & (up < side)
        cells, codes = up[inside].astype(np.intp) * side + across[inside].astype(np.intp), codes[inside]
        counts += np.bincount(cells, minlength=side**2)
        if colouring:
            lots = rng.random(len(cells)) - colouring.plain(codes)
            np.maximum.at(best, cells, lots)
            won = lots == best[cells]
            drawn[cells[won]] = codes[won]
    _paint(ax, counts.reshape(side, side), drawn, colouring, (low[0], high[0], low[1], high[1]))
    return gaps, n - gaps - int(counts.sum())


def _paint(ax: Axes, counts: Array, codes: Array, colouring: Colouring | None, extent: Any) -> None:
    norm = LogNorm(1, max(counts.max(), 10))
    show = partial(ax.imshow, extent=extent, origin="lower", aspect="auto", interpolation="none")
    if colouring:
        picture = colouring.colours(codes).reshape(*counts.shape, 4)
        picture[..., 3] = (counts > 0) * (0.5 + 0.5 * norm(np.maximum(counts, 1)))
        show(picture)
    else:
        image = show(np.ma.masked_equal(counts, 0), cmap=_DENSITY, norm=norm)
        colour_bar(ax, image, "Rows in a cell", format="{x:,.0f}").minorticks_off()
