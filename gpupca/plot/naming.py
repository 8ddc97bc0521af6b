"""Names beside points, kept clear of each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox

from gpupca._types import Array
from gpupca.plot.style import GREY, LITERAL, shown

_WAYS = np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)])
_UNITS = _WAYS / np.hypot(*_WAYS.T)[:, None]
_GAPS = (3, 9, 17, 27, 40)  # points


class Names(Artist):
    """Places its names just before each drawing, when the layout is known. One with no room is hidden until a zoom."""

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._ax = ax
        self._names: list[Annotation] = []
        self.set_in_layout(False)
        ax.add_artist(self)

    def add(self, points: Array, names: Sequence[object], **style: Any) -> None:
        """These have the first choice of place, in their order."""
        leader = {"arrowstyle": "-", "linewidth": 0.4, "color": style.get("color", GREY), "shrinkA": 0, "shrinkB": 2}
        style |= {"textcoords": "offset points", "ha": "center", "va": "center", "in_layout": False, "zorder": 5}
        self._names[:0] = [
            self._ax.annotate(shown(name, 24), tuple(point), (0, 0), arrowprops=leader, **style, **LITERAL)
            for point, name in zip(points, names, strict=True)
            if np.isfinite(point).all()
        ]

    def draw(self, renderer: Any) -> None:
        pixels, frame, to_screen = renderer.points_to_pixels(1), self._ax.bbox, self._ax.transData.transform
        anchors = [to_screen(name.xy) for name in self._names]
        taken = [Bbox([anchor - 1.5 * pixels, anchor + 1.5 * pixels]) for anchor in anchors]
        for name, anchor in zip(self._names, anchors, strict=True):
            name.set_visible(True)
            half = np.divide(Text.get_window_extent(name, renderer).size, 2)  # without its leader
            ways = _WAYS[np.argsort(_UNITS @ (to_screen((0, 0)) - anchor), kind="stable")]  # outward first
            for step in (way * (half + gap * pixels / np.hypot(*way)) for gap in _GAPS for way in ways):
                box = Bbox([anchor + step - half, anchor + step + half])
                if frame.contains(*box.min) and frame.contains(*box.max) and not box.count_overlaps(taken):
                    name.xyann = tuple(step / pixels)
                    taken.append(box)
                    break
            else:
                name.set_visible(False)
