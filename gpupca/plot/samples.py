"""The figures of rows. `X` is the data itself, in any form that `transform` takes, and is read once, in blocks."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from gpupca._types import HostArray
from gpupca.io import Scan, scan
from gpupca.io.errors import listed
from gpupca.model import Model
from gpupca.model.limits import check_level, empirical_limits, q_limit, t2_limit
from gpupca.options import Options
from gpupca.plot.cloud import Cloud, draw_biplot, draw_scores
from gpupca.plot.colours import Tally, colouring
from gpupca.plot.common import (
    BLOCKS,
    BLUE,
    MAX_STEPS,
    RED,
    binned_ranges,
    blocks,
    counted,
    index_of,
    model_of,
    number,
    percent,
    require_count,
    spooled,
    styled_axes,
)
from gpupca.sources import tensors
from gpupca.sources.base import Source
from gpupca.transform.diagnostics import Monitor
from gpupca.transform.functions import BlockFunction, Scores
from gpupca.transform.run import iter_transform

MAX_NAMES = 100
STATISTICS = ("Hotelling's T²", "Squared residual Q")  # in the order of the columns that `Monitor` gives


def scores(
    pca: Any,
    X: Any,
    labels: Any = None,
    *,
    components: Sequence[int] | None = None,
    names: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The rows of X on two components, the first two by default; or on one, against the row's number.

    labels: what to colour by. names: text to write beside each of at most 100 points.
    Each is one value for each row, or the name of a label in X, when X is a file or a `scan`.
    """
    if components is None:
        components = (1, 2)[: model_of(pca).n_components]
    cloud = _cloud(pca, X, labels, names, components, fewest=1)
    draw_scores(ax := styled_axes(ax), cloud)
    return ax


def biplot(
    pca: Any,
    X: Any,
    labels: Any = None,
    *,
    components: Sequence[int] = (1, 2),
    names: Any = None,
    top: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """`scores` in standard deviations, with the loadings of the `top` features that weigh most in them as arrows."""
    require_count("top", top)
    cloud = _cloud(pca, X, labels, names, components, fewest=2)
    draw_biplot(ax := styled_axes(ax), cloud, top)
    return ax


def t2_chart(pca: Any, X: Any, *, level: float = 0.99, limits_from: Any = None, ax: Axes | None = None) -> Axes:
    """Hotelling's T² of each row, against its control limit: how far out it lies along the components.

    limits_from: normal rows that the fit has not seen, whose quantile is then the limit.
    """
    return _chart(pca, X, 0, level, limits_from, ax)


def q_chart(pca: Any, X: Any, *, level: float = 0.99, limits_from: Any = None, ax: Axes | None = None) -> Axes:
    """The squared residual Q of each row, against its control limit: how much of it the components miss."""
    return _chart(pca, X, 1, level, limits_from, ax)


def _chart(pca: Any, X: Any, column: int, level: float, normal: Any, ax: Axes | None) -> Axes:
    model = model_of(pca)
    check_level(level)
    if normal is None:
        limit = (t2_limit, q_limit)[column](model, level)
    else:
        normal_statistics = (block for _, block in blocks(_run(Monitor, pca, model, normal)))
        limit = empirical_limits(model, normal_statistics, level)[column]
    statistics = _run(Monitor, pca, model, X)
    draw_chart(ax := styled_axes(ax), statistics, column, limit, level)
    return ax


def _run(kind: type[BlockFunction], pca: Any, model: Model, X: Any) -> Source:
    running = {name: getattr(pca, name) for name in ("device", "memory", "progress") if hasattr(pca, name)}
    return spooled(iter_transform(kind, model, X, Options(**running)))


def _cloud(pca: Any, X: Any, labels: Any, names: Any, components: Sequence[int], fewest: int) -> Cloud:
    model = model_of(pca)
    if np.ndim(components) != 1 or not fewest <= len(set(components)) == len(components) <= 2:
        raise ValueError(f"components must be two different numbers, such as (1, 2), not {components!r}.")
    pair = [index_of(model, component) for component in components]
    title = labels if isinstance(labels, str) else getattr(labels, "name", None)
    X = scan(X) if isinstance(X, (str, os.PathLike)) else X
    labels = _per_row("labels", labels, X)
    names = _per_row("names", names, X)
    if names is not None and len(names) > MAX_NAMES:
        raise ValueError(f"{len(names):,} names would hide the points. Draw at most {MAX_NAMES} rows with names.")
    chosen = {name: getattr(model, name)[pair] for name in ("components", "component_std", "is_nonnull")}
    rows = _run(Scores, pca, replace(model, whiten=False, **chosen), X)
    for what, values in (("labels", labels), ("names", names)):
        if values is not None and len(values) != rows.shape[0]:
            raise ValueError(f"X has {rows.shape[0]:,} rows, but there are {len(values):,} {what}. Give one for each.")
    cloud = Cloud(model, rows, {index: column for column, index in enumerate(pair)}, names=names)
    if labels is None:
        return cloud
    tally = Tally()
    for span in BLOCKS.spans(len(labels)):
        tally.add(labels[span])
    colours = colouring(tally, "" if title is None else title)
    return replace(cloud, colouring=colours, codes=lambda span: colours.encode(labels[span]))


def _per_row(what: str, values: Any, X: Any) -> HostArray | None:
    if values is None:
        return None
    if isinstance(values, str):
        if not isinstance(X, Scan):
            raise ValueError(f"{what}={values!r} names a label, which only a file has. Give the values themselves.")
        if values not in X.label_names:
            raise ValueError(
                f"{X.paths[0]} has no label {values!r}. Its labels are: {listed(X.label_names) or 'none'}. "
                "A column of numbers becomes one with gpupca.scan(path, labels=...)."
            )
        return np.concatenate([chunk[values] for chunk in X.label_chunks()])
    values = tensors.to_host(values)
    array = np.asarray(values, None if hasattr(values, "dtype") else object)
    if array.ndim != 1:
        raise ValueError(f"{what} has shape {array.shape}. Give one value for each row.")
    return array


def draw_chart(ax: Axes, statistics: Source, column: int, limit: float, level: float) -> None:
    """A control chart of T² (column 0) or Q (column 1)."""
    n = statistics.shape[0]
    at, low, mean, high = binned_ranges(((span, block[:, column]) for span, block in blocks(statistics)), n)
    n_over = n_known = 0
    for _, block in blocks(statistics):
        n_over += int((block[:, column] > np.float64(limit)).sum())
        n_known += int(np.isfinite(block[:, column]).sum())
    rows = at + 1
    alarm = high > limit
    if n <= MAX_STEPS:
        ax.plot(rows, high, color=BLUE, linewidth=0.7, marker="o" if n <= 200 else "", markersize=3)
        ax.plot(rows[alarm], high[alarm], "o", color=RED, markersize=4 if n <= 200 else 2.5)
        ax.set_xlabel("Row")
    else:
        ax.fill_between(rows, low, np.fmax(np.minimum(high, limit), low), color=BLUE, alpha=0.3, linewidth=0)
        ax.fill_between(rows, np.maximum(low, limit), np.maximum(high, limit), color=RED, alpha=0.4, linewidth=0)
        ax.plot(rows, mean, color=BLUE, linewidth=0.7)
        peaks = np.argsort(-np.where(alarm, high, 0))[: min(alarm.sum(), 10)]  # A lone spike is thinner than a pixel.
        ax.plot(rows[peaks], high[peaks], "o", color=RED, markersize=2.5)
        ax.set_xlabel(f"Row (range and mean of each {math.ceil(n / MAX_STEPS):,})")
    ax.axhline(limit, color=RED, linewidth=1, linestyle="--")
    if limit and np.fmax.reduce(high) > 20 * limit:  # On a plain scale the limit would lie on the floor.
        ax.set_yscale("log")
        ax.set_ylim(bottom=np.clip(np.fmin.reduce(low), limit / 100, limit / 2))
    else:
        ax.set_ylim(bottom=0)
    ax.set_xmargin(0.01)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter("{x:,.0f}" if n < 10**6 else EngFormatter(sep=""))
    ax.set_ylabel(STATISTICS[column])
    count = f"{n_over:,} of {counted(n_known, 'row')} ({percent(n_over / max(n_known, 1))})"
    ax.set_title(f"{count} above the {100 * level:g}% limit, {number(limit)}", loc="left", fontsize="medium")
