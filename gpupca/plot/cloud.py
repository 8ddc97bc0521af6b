"""Rows as points in a plane: one mark each while they are few, and a grid of counts beyond that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox

from gpupca._types import HostArray
from gpupca.model import Model, conventions
from gpupca.plot.colours import Colouring, colour_bar
from gpupca.plot.common import BLUE, GREY, LITERAL, RED, blocks, component_title, counted, feature_name, shown
from gpupca.sources.base import Source

MAX_MARKS = 20_000
_DENSITY = LinearSegmentedColormap.from_list("density", ["#a9c6e8", BLUE, "#1b2a49", "#b0356b", "#fbc54a"])
_DIRECTIONS = np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)])
_UNITS = _DIRECTIONS / np.hypot(*_DIRECTIONS.T)[:, None]
_DISTANCES = (3, 9, 17, 27, 40)  # points


@dataclass(frozen=True)
class Cloud:
    """Plain scores, with the colour and the name of each row."""

    model: Model
    scores: Source
    columns: dict[int, int]  # for each component to draw, by its index: its column in `scores`
    colouring: Colouring | None = None
    codes: Callable[[slice], HostArray] | None = None  # of those rows, as the colouring encodes them
    names: Sequence[object] | None = None

    def points(self, factors: HostArray) -> Iterator[tuple[HostArray, HostArray, HostArray]]:
        """Blocks of x, y and code. With one component, x is the row's number."""
        for span, block in blocks(self.scores):
            *x, y = (block[:, column] * factors[index] for index, column in self.columns.items())
            rows = np.arange(span.start + 1.0, span.stop + 1)
            yield x[0] if x else rows, y, self.codes(span) if self.codes else np.zeros(len(y))


class Names(Artist):
    """Places its names just before each drawing, when the layout is known. One with no room is hidden until a zoom."""

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._ax = ax
        self._names: list[Annotation] = []
        self.set_in_layout(False)
        ax.add_artist(self)

    def add(self, points: HostArray, names: Sequence[object], **style: Any) -> None:
        """These have the first choice of place, in their order."""
        leader = {"arrowstyle": "-", "linewidth": 0.4, "color": style.get("color", GREY), "shrinkA": 0, "shrinkB": 2}
        style |= {"textcoords": "offset points", "ha": "center", "va": "center", "in_layout": False, "zorder": 5}
        self._names[:0] = [
            self._ax.annotate(shown(name, 24), tuple(point), (0, 0), arrowprops=leader, **style, **LITERAL)
            for point, name in zip(points, names, strict=True)
            if np.isfinite(point).all()
        ]

    def draw(self, renderer: Any) -> None:
        pixels = renderer.points_to_pixels(1)
        to_screen = self._ax.transData.transform
        anchors = [to_screen(name.xy) for name in self._names]
        taken = [Bbox([anchor - 1.5 * pixels, anchor + 1.5 * pixels]) for anchor in anchors]
        for name, anchor in zip(self._names, anchors, strict=True):
            name.set_visible(True)
            half = np.divide(Text.get_window_extent(name, renderer).size, 2)  # without its leader
            ways = _DIRECTIONS[np.argsort(_UNITS @ (to_screen((0, 0)) - anchor), kind="stable")]  # outward first
            for step in (way * (half + far * pixels / np.hypot(*way)) for far in _DISTANCES for way in ways):
                box = Bbox([anchor + step - half, anchor + step + half])
                is_inside = self._ax.bbox.contains(*box.min) and self._ax.bbox.contains(*box.max)
                if is_inside and not box.count_overlaps(taken):
                    name.xyann = tuple(step / pixels)
                    taken.append(box)
                    break
            else:
                name.set_visible(False)


def draw_scores(ax: Axes, cloud: Cloud) -> None:
    model = cloud.model
    _draw(ax, cloud, model.whitening_scale if model.whiten else np.ones(model.n_components), Names(ax))
    *x, y = (component_title(model, index) + ", whitened" * bool(model.whiten) for index in cloud.columns)
    ax.set(xlabel=x[0] if x else "Row", ylabel=y)


def draw_biplot(ax: Axes, cloud: Cloud, top: int) -> None:
    """Gabriel's: a point times an arrow is that row's preprocessed value of that feature, as two components hold it."""
    model = cloud.model
    pair = list(cloud.columns)
    names = Names(ax)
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
    ruler = ax.secondary_xaxis("top", functions=(lambda x: np.divide(x, stretch), lambda x: np.multiply(x, stretch)))
    ruler.set_xlabel("Loading (the same scale on both axes)")
    ruler.set_color(RED)


def _draw(ax: Axes, cloud: Cloud, factors: HostArray, names: Names) -> None:
    n = cloud.scores.shape[0]
    if n <= MAX_MARKS:
        x, y, codes = map(np.concatenate, zip(*cloud.points(factors), strict=True))
        kept = np.isfinite(y)
        _marks(ax, x[kept], y[kept], codes[kept], cloud.colouring)
        if cloud.names is not None:
            names.add(np.column_stack([x, y]), cloud.names, fontsize="small", alpha=0.8)
            ax.margins(0.08)
        n_missing = n - int(kept.sum())
        n_outside = 0
    else:
        n_missing, n_outside = _grid(ax, cloud, factors)
    if cloud.colouring:
        cloud.colouring.draw_key(ax)
    for line in (ax.axhline, ax.axvline)[: len(cloud.columns)]:
        line(0, color=GREY, linewidth=0.5, alpha=0.6, zorder=-1)
    left_out = {"with missing values": n_missing, "far outside the view": n_outside}
    if notes := [f"{counted(count, 'row')} {why}" for why, count in left_out.items() if count]:
        ax.text(0.01, 0.01, f"Not shown: {'; '.join(notes)}", transform=ax.transAxes, fontsize="small", color=RED)


def _marks(ax: Axes, x: HostArray, y: HostArray, codes: HostArray, colouring: Colouring | None) -> None:
    n = max(len(x), 1)
    order = np.random.default_rng(0).permutation(len(x))  # In a sorted file the last group would cover the rest.
    if colouring:
        order = order[np.argsort(~colouring.is_grey(codes[order]), kind="stable")]
    ax.scatter(
        x[order],
        y[order],
        s=np.clip(350 / n**0.5, 3, 22),
        color=colouring.colours(codes[order]) if colouring else BLUE,
        alpha=0.9 if n < 2000 else 0.7 if colouring else 0.4,
        linewidths=0,
        rasterized=n > 1000,
    )


def _view(cloud: Cloud, factors: HostArray) -> HostArray:
    """(2, 2): the lower and the upper corner. It holds every row, unless a few would shrink the rest to a dot."""
    low, high = np.full(2, np.inf), np.full(2, -np.inf)
    samples = []
    rng = np.random.default_rng(0)
    for x, y, _ in cloud.points(factors):
        low = np.fmin(low, [np.fmin.reduce(x), np.fmin.reduce(y)])
        high = np.fmax(high, [np.fmax.reduce(x), np.fmax.reduce(y)])
        rows = rng.integers(len(x), size=int(MAX_MARKS / cloud.scores.shape[0] * len(x)) + 1)
        samples.append(np.column_stack([x[rows], y[rows]]))
    sample = np.concatenate(samples)
    if not len(sample := sample[np.isfinite(sample[:, 1])]):
        return np.nan_to_num([low - 1, high + 1], posinf=-1, neginf=1)
    first, last = np.quantile(sample, [0.001, 0.999], axis=0)
    reach = np.where(last > first, 2 * (last - first), np.inf)
    low = np.where(low < first - reach, first - reach / 4, low)
    high = np.where(high > last + reach, last + reach / 4, high)
    margin = np.where(high > low, 0.02 * (high - low), np.maximum(abs(high), 1))
    return np.array([low - margin, high + margin])


def _grid(ax: Axes, cloud: Cloud, factors: HostArray) -> tuple[int, int]:
    """Each cell takes the colour of one of its rows, drawn at random. Counts the rows with NaN, and out of view."""
    n = cloud.scores.shape[0]
    side = int(np.clip(n**0.5 * 0.8, 150, 280))  # cells
    low, high = _view(cloud, factors)
    counts = np.zeros(side**2, np.int64)
    best = np.full(side**2, -np.inf)  # the highest lot that a row of each cell has drawn
    drawn = np.zeros(side**2)  # that row's code
    rng = np.random.default_rng(0)
    n_missing = 0
    for x, y, codes in cloud.points(factors):
        n_missing += int(np.isnan(y).sum())
        across, up = ((values - low[i]) * (side / (high[i] - low[i])) for i, values in enumerate((x, y)))
        inside = (across >= 0) & (across < side) & (up >= 0) & (up < side)
        cells = up[inside].astype(np.intp) * side + across[inside].astype(np.intp)
        counts += np.bincount(cells, minlength=side**2)
        if cloud.colouring:
            lots = rng.random(len(cells)) - cloud.colouring.is_grey(codes[inside])
            np.maximum.at(best, cells, lots)
            won = lots == best[cells]
            drawn[cells[won]] = codes[inside][won]
    _paint(ax, counts.reshape(side, side), drawn, cloud.colouring, (low[0], high[0], low[1], high[1]))
    return n_missing, n - n_missing - int(counts.sum())


def _paint(ax: Axes, counts: HostArray, codes: HostArray, colouring: Colouring | None, extent: Any) -> None:
    norm = LogNorm(1, max(counts.max(), 10))
    show = partial(ax.imshow, extent=extent, origin="lower", aspect="auto", interpolation="none")
    if colouring:
        picture = colouring.colours(codes).reshape(*counts.shape, 4)
        picture[..., 3] = (counts > 0) * (0.5 + 0.5 * norm(np.maximum(counts, 1)))
        show(picture)
    else:
        image = show(np.ma.masked_equal(counts, 0), cmap=_DENSITY, norm=norm)
        colour_bar(ax, image, "Rows in a cell", format="{x:,.0f}").minorticks_off()
