"""What the figures share: checks, rows too many to hold, one look, and users' text drawn as it was written."""

import math
import unicodedata
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gpupca._types import HostArray
from gpupca.model import Model
from gpupca.sources.base import ROWS, Blocking, Source
from gpupca.sources.shards import Shards
from gpupca.sources.spill import Spool

BLOCKS = Blocking(ROWS, 2**17)
MAX_STEPS = 1000  # of a line, beyond which ranges are drawn
BLUE, RED, GREY = "#2f6db3", "#c8402f", "#8a9099"
# Without these, matplotlib reads what lies between two dollar signs as a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def model_of(pca: Any) -> Model:
    model = pca if isinstance(pca, Model) else pca.model_ if hasattr(type(pca), "model_") else None
    if not isinstance(model, Model):
        kind = f"{type(pca).__module__}.{type(pca).__name__}"
        raise TypeError(f"The first argument must be a fitted gpupca.PCA or IncrementalPCA, not a {kind}.")
    if not model.n_components:
        raise ValueError("The model has no components to draw. Fit it with n_components of 1 or more.")
    return model


def index_of(model: Model, component: object) -> int:
    if not (isinstance(component, Integral) and 1 <= int(component) <= model.n_components):
        raise ValueError(
            f"There is no component {component!r}: they are numbered from 1, and the model has {model.n_components}. "
            "Choose among those, or fit more."
        )
    return int(component) - 1


def require_count(name: str, value: object) -> None:
    if not (isinstance(value, Integral) and int(value) >= 1):
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}.")


def spooled(pieces: Iterable[HostArray]) -> Source:
    """Rows kept in a temporary file: a figure reads them once for its limits and again to draw them."""
    spool = Spool()
    kept = [spool.keep(piece) for piece in pieces if len(piece)]
    if not kept:
        raise ValueError("X has no rows to draw. If it is an iterator that the fit used up, make it again.")
    return Shards(kept)


def blocks(rows: Source) -> Iterator[tuple[slice, HostArray]]:
    return ((span, rows.block(ROWS, span)) for span in BLOCKS.spans(rows.shape[0]))


def styled_axes(ax: Axes | None) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt  # Only here, since it chooses a window system.

        ax = plt.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def shown(text: object, max_length: int = 32) -> str:
    """On one line, with no character that XML forbids. A long one loses its middle, since names differ at the ends."""
    line = " ".join(str(text).split())
    if any(unicodedata.east_asian_width(c) in ("W", "F") for c in line[:max_length]):
        max_length //= 2  # These letters take twice the room.
    if len(line) > max_length:
        line = f"{line[: max_length - 1 - max_length // 3]}…{line[-(max_length // 3) :]}"
    return "".join("\ufffd" if unicodedata.category(c) in ("Cc", "Cs") or c in "\ufffe\uffff" else c for c in line)


def percent(fraction: float) -> str:
    """Never 0% or 100% by rounding alone."""
    if 0 < fraction < 0.001:
        return f"{100 * fraction:.2g}%" if fraction >= 1e-6 else "<0.0001%"
    return ">99.9%" if 0.9995 <= fraction < 1 - 1e-12 else f"{fraction:.1%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 999.9 <= value < 1e10 else f"{value:#.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def component_title(model: Model, index: int) -> str:
    return f"PC{index + 1} ({percent(model.ratios[index])})"


def feature_name(model: Model, index: int) -> str:
    return model.feature_names[index] if model.feature_names else f"feature_{index + 1}"


def binned_ranges(
    pieces: Iterable[tuple[slice, HostArray]], n: int
) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """For at most MAX_STEPS runs of n values: the middle position from 0, and the minimum, mean and maximum."""
    length = math.ceil(n / MAX_STEPS)
    starts = np.arange(0, n, length)
    low, high = np.full((2, len(starts)), np.nan)
    total, count = np.zeros((2, len(starts)))
    for span, values in pieces:
        runs = slice(span.start // length, math.ceil(span.stop / length))
        cuts = np.maximum(starts[runs] - span.start, 0)
        low[runs] = np.fmin(low[runs], np.fmin.reduceat(values, cuts))
        high[runs] = np.fmax(high[runs], np.fmax.reduceat(values, cuts))
        total[runs] += np.add.reduceat(np.where(np.isnan(values), 0, values), cuts, dtype=np.float64)
        count[runs] += np.add.reduceat(~np.isnan(values), cuts, dtype=np.int64)
    return (starts + np.minimum(starts + length, n) - 1) / 2, low, total / np.where(count, count, np.nan), high
