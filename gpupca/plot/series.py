"""Values in order, however many: a line while they are few, and the range of each stretch beyond that."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from gpupca._types import Array
from gpupca.plot.inputs import blocks
from gpupca.plot.style import BLUE, RED, counted, number, percent
from gpupca.sources.base import Source

MOST_STEPS = 1000
STATISTICS = ("Hotelling's T²", "Squared residual Q")  # in the order of the Monitor kernel's columns


def stretches(pieces: Iterable[tuple[slice, Array]], n: int) -> tuple[Array, Array, Array, Array]:
    """For at most MOST_STEPS runs of n values: the middle position from 0, and the least, mean and greatest value."""
    length = -(-n // MOST_STEPS)
    starts = np.arange(0, n, length)
    low, high = np.full((2, len(starts)), np.nan)
    total, count = np.zeros((2, len(starts)))
    for span, values in pieces:
        runs = slice(span.start // length, -(-span.stop // length))
        cuts, known = np.maximum(starts[runs] - span.start, 0), ~np.isnan(values)
        low[runs] = np.fmin(low[runs], np.fmin.reduceat(values, cuts))
        high[runs] = np.fmax(high[runs], np.fmax.reduceat(values, cuts))
        total[runs] += np.add.reduceat(np.where(known, values, 0), cuts, dtype=np.float64)
        count[runs] += np.add.reduceat(known, cuts, dtype=np.int64)
    return (starts + np.minimum(starts + length, n) - 1) / 2, low, total / np.where(count, count, np.nan), high


def draw_chart(ax: Axes, statistics: Source, column: int, limit: float, level: float) -> None:
    """A control chart of T² (column 0) or Q (column 1)."""
    n = statistics.shape[0]
    at, low, mean, high = stretches(((span, block[:, column]) for span, block in blocks(statistics)), n)
    over, known = np.sum(
        [((b[:, column] > np.float64(limit)).sum(), np.isfinite(b[:, column]).sum()) for _, b in blocks(statistics)], 0
    )
    rows, alarm = at + 1, high > limit
    if n <= MOST_STEPS:
        ax.plot(rows, high, color=BLUE, linewidth=0.7, marker="o" if n <= 200 else "", markersize=3)
        ax.plot(rows[alarm], high[alarm], "o", color=RED, markersize=4 if n <= 200 else 2.5)
        ax.set_xlabel("Row")
    else:
        ax.fill_between(rows, low, np.fmax(np.minimum(high, limit), low), color=BLUE, alpha=0.3, linewidth=0)
        ax.fill_between(rows, np.maximum(low, limit), np.maximum(high, limit), color=RED, alpha=0.4, linewidth=0)
        ax.plot(rows, mean, color=BLUE, linewidth=0.7)
        peaks = np.argsort(-np.where(alarm, high, 0))[: min(alarm.sum(), 10)]  # A lone spike is thinner than a pixel.
        ax.plot(rows[peaks], high[peaks], "o", color=RED, markersize=2.5)
        ax.set_xlabel(f"Row (range and mean of each {-(-n // MOST_STEPS):,})")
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
    verdict = f"{over:,} of {counted(known, 'row')} ({percent(over / max(known, 1))}) above"
    ax.set_title(f"{verdict} the {100 * level:g}% limit, {number(limit)}", loc="left", fontsize="medium")
