"""From a label of any number of rows and distinct values to a few colours, or to a scale."""

import math
import re
from collections import Counter
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.lines import Line2D

from gpupca._types import HostArray
from gpupca.plot.common import LITERAL, counted, shown

# Matplotlib's twenty, the strong ones first, with its two greys replaced: grey means no colour of its own.
_PALETTE = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
_PALETTE[[7, 17]] = to_rgba_array(["#1b2a49", "#f2d413"])
_OTHER, _MISSING = to_rgba_array(["#aeb2b8", "#dcdee1"])
_MAX_COUNTED = 50_000  # distinct values
_MAX_CLASS_NUMBERS = 200
_NO_NUMBER = ("NA", "N/A", "NaN", "nan", math.inf, -math.inf)


def _factorize(values: HostArray) -> tuple[HostArray, list[Any]]:
    """Each row's position among the distinct values, and those. A missing or empty one is at -1."""
    import pandas as pd  # Slow to load, and rows without labels do not need it.

    codes, keys = pd.factorize(values if values.dtype.kind in "biuO" else values.astype(object))
    empty = np.array([isinstance(key, str) and not key for key in keys], bool)
    return np.append(np.where(empty, -1, np.cumsum(~empty) - 1), -1)[codes], keys[~empty].tolist()


def _numbers(values: HostArray) -> HostArray:
    """With NaN for what is no finite number."""
    import pandas as pd

    numbers = np.asarray(pd.to_numeric(values, errors="coerce"), np.float64)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _natural_order(key: object) -> str:
    """Sorts "day 2" before "day 10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(key).lower())


class Tally:
    """What one label holds, learnt from its rows a block at a time."""

    def __init__(self) -> None:
        self.counts: Counter[Any] = Counter()
        self.complete = True  # False once rare values have been forgotten to save memory
        self.numeric = True
        self.has_missing = False
        self.low, self.high = math.inf, -math.inf
        self.bulk = math.inf, -math.inf  # the range without the extremes

    def add(self, values: HostArray) -> None:
        if self.numeric:
            self._measure(values)
        if self.complete or not (self.numeric and values.dtype.kind in "iuf"):
            codes, keys = _factorize(values)
            self.has_missing |= bool((codes < 0).any())
            self.counts.update(dict(zip(keys, np.bincount(codes + 1)[1:].tolist(), strict=True)))
            if self.numeric:
                words = np.array([key for key in keys if key not in _NO_NUMBER], object)
                self.numeric = not np.isnan(_numbers(words)).any()
        if len(self.counts) > _MAX_COUNTED:
            self.counts = Counter(dict(self.counts.most_common(_MAX_COUNTED // 10)))
            self.complete = False

    def _measure(self, values: HostArray) -> None:
        numbers = _numbers(values)
        if len(numbers := numbers[~np.isnan(numbers)]):
            self.low, self.high = min(self.low, numbers.min()), max(self.high, numbers.max())
            first, last = np.quantile(numbers[:: len(numbers) // 2000 + 1], [0.01, 0.99], method="nearest")
            self.bulk = min(self.bulk[0], first), max(self.bulk[1], last)

    @property
    def continuous(self) -> bool:
        """Numbers are measurements, unless they are few and whole, or count up from 0 or 1 as classes do."""
        if not self.numeric or self.low >= self.high:
            return False
        distinct = len(self.counts)
        if not self.complete or (_numbers(np.array(list(self.counts), object)) % 1 > 0).any():
            return distinct > 2
        classes = self.low in (-1, 0, 1) and self.high - self.low < distinct <= _MAX_CLASS_NUMBERS
        return distinct > len(_PALETTE) and not classes


class Scale:
    """Colours for a measurement."""

    def __init__(self, tally: Tally, title: object) -> None:
        self.title = title
        low, high = tally.bulk
        if not 0 < 3 * (high - low) < tally.high - tally.low:  # Extremes are cut only if they would use up the scale.
            low, high = tally.low, tally.high
        self._cut = ("neither", "min", "max", "both")[int(tally.low < low) + 2 * int(tally.high > high)]
        self._map = ScalarMappable(Normalize(low, high), colormaps["viridis"].with_extremes(bad=_MISSING))

    def encode(self, values: HostArray) -> HostArray:
        return _numbers(values)

    def colours(self, codes: HostArray) -> HostArray:
        return self._map.to_rgba(codes)

    def is_grey(self, codes: HostArray) -> HostArray:
        """The rows drawn in grey, which go under the others."""
        return np.isnan(codes)

    def draw_key(self, ax: Axes) -> None:
        colour_bar(ax, self._map, shown(self.title), extend=self._cut)


class Groups:
    """A colour for each of the commonest values, and grey for the rest."""

    def __init__(self, tally: Tally, title: object) -> None:
        self.title = title
        self._tally = tally
        keys = [key for key, _ in tally.counts.most_common(len(_PALETTE))]
        order = np.argsort(_numbers(np.array(keys, object)) if tally.numeric else [_natural_order(key) for key in keys])
        self._codes = {keys[at]: code for code, at in enumerate(order)}
        self._palette = np.vstack([_PALETTE[: len(keys)], _OTHER, _MISSING])

    def encode(self, values: HostArray) -> HostArray:
        codes, keys = _factorize(values)
        other = len(self._codes)
        return np.array([*(self._codes.get(key, other) for key in keys), other + 1], np.float64)[codes]

    def colours(self, codes: HostArray) -> HostArray:
        return self._palette[codes.astype(int)]

    def is_grey(self, codes: HostArray) -> HostArray:
        return codes >= len(self._codes)

    def draw_key(self, ax: Axes) -> None:
        names = [shown(int(key) if isinstance(key, float) and key.is_integer() else key) for key in self._codes]
        entries = list(zip(names, self._palette, strict=False))
        if others := len(self._tally.counts) - len(names):
            entries.append((counted(others, "other label") if self._tally.complete else "other labels", _OTHER))
        if self._tally.has_missing:
            entries.append(("no label", _MISSING))
        marks = [Line2D([], [], marker="o", linestyle="", markersize=5, color=colour) for _, colour in entries]
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
        look: dict[str, Any] = {"frameon": False, "fontsize": "small", "handletextpad": 0.1, "labelspacing": 0.3}
        # The names go in afterwards, since a legend may skip one with a leading underscore.
        legend = ax.legend(marks, [""] * len(marks), title=shown(self.title), **place, **look)
        legend.get_title().set(size="small", weight="bold", **LITERAL)
        for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
            text.set(text=name, **LITERAL)


Colouring = Scale | Groups


def colouring(tally: Tally, title: object) -> Colouring:
    return (Scale if tally.continuous else Groups)(tally, title)


def colour_bar(ax: Axes, colours: ScalarMappable, title: str, **style: Any) -> Colorbar:
    bar = ax.figure.colorbar(colours, cax=ax.inset_axes((1.03, 0.2, 0.025, 0.6)), **style)
    bar.set_label(title, **LITERAL)
    bar.outline.set_visible(False)
    return bar
