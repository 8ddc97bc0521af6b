"""The page's figures, as SVG. Their text stays text, so the reader's browser finds fonts for any script."""

import io
import math
import re
import warnings
from collections.abc import Callable
from functools import partial

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpupca import plot
from gpupca.io import Scan
from gpupca.model import Model
from gpupca.plot.cloud import draw_biplot, draw_scores
from gpupca.plot.components import is_picture
from gpupca.plot.series import draw_chart
from gpupca.plot.style import prepared
from gpupca.report.gathering import COMPONENTS, LEVEL, Rows

_INK = "#30363d"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gpupca",
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # Text is measured in the first, and the second is as wide.
    "axes.edgecolor": "#9aa0a8",
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
}
_WIDE, _HALF = 9.6, 4.7  # inches
ARROWS, _PICTURES, _ACROSS = 12, 16, 8


def _svg(width: float, height: float, draw: Callable[..., object]) -> Markup:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure, text = Figure((width, height), layout="constrained"), io.StringIO()
        ax: Axes = figure.subplots()
        draw(ax=prepared(ax))
        figure.savefig(text, format="svg", dpi=150, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    # Matplotlib has escaped the text. Its prologue has no place in a page, and its groups' ids would repeat there.
    svg = re.sub(r'<g id="[^"]*"', "<g", text.getvalue())
    return Markup(svg[svg.index("<svg") :])


def image_shape(model: Model, found: Scan) -> tuple[int, ...] | None:
    """The file's own; or a square, if the features are unnamed and each is like the one that would lie below it."""
    if found.image_shape:
        return found.image_shape if is_picture(found.image_shape) else None
    side = math.isqrt(model.n_features)
    if model.feature_names or side < 8 or side**2 != model.n_features:
        return None
    axes = model.components[:COMPONENTS]
    below, aside = (np.mean((axes[:, lag:] * axes[:, :-lag]).sum(axis=1)) for lag in (side, side // 2))
    return (side, side) if below > max(aside, 0) + 0.4 else None


def figures(rows: Rows, shape: tuple[int, ...] | None) -> dict[str, list[Markup]]:
    """By the section of the page."""
    model, k = rows.model, rows.model.n_components
    first, several = range(min(k, 2)), range(max(len(rows.colourings), 1))
    clouds = [rows.cloud(first, colour) for colour in several] + ([rows.cloud(range(2, 4))] if k >= 4 else [])
    statistics = range(2 if model.tail_norms[0] else 1)
    chart = partial(draw_chart, statistics=rows.results, level=LEVEL)
    drawn = {
        "scree": [_svg(5.2, 3.5, partial(plot.scree, model))],
        "scores": [
            _svg(_WIDE, 4.4 if at else 5.4, partial(draw_scores, cloud=cloud)) for at, cloud in enumerate(clouds)
        ],
        "charts": [_svg(_WIDE, 2.4, partial(chart, column=column, limit=rows.limits[column])) for column in statistics],
    }
    if shape:
        lines = math.ceil(min(k, _PICTURES) / _ACROSS)
        pictures = partial(plot.images, model, shape, count=_PICTURES, columns=min(_ACROSS, max(k, 4)))
        return drawn | {"images": [_svg(_WIDE, 1.55 * lines if k > 4 else 2.6, pictures)]}
    if k > 1:
        drawn["biplot"] = [_svg(_WIDE, 7, partial(draw_biplot, cloud=clouds[0], top=ARROWS))]
    height = min(1 + 0.2 * model.n_features, 3.1)
    drawn["loadings"] = [_svg(_HALF, height, partial(plot.loadings, model, i + 1)) for i in range(min(k, COMPONENTS))]
    return drawn
