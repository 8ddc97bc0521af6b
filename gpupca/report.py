"""One self-contained HTML page about a fit, with no script and nothing to fetch."""

import io
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from pathlib import Path

import jinja2
import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from gpupca import __version__, plot
from gpupca._types import Array, HostArray
from gpupca.files import PathLike, atomic
from gpupca.io import Scan
from gpupca.io.errors import dimensions, listed
from gpupca.io.table import IDENTIFIERS
from gpupca.model import Model
from gpupca.model.limits import ControlLimits, training_limits
from gpupca.model.output import Importance
from gpupca.options import Options
from gpupca.plot.cloud import MAX_MARKS, Cloud, draw_biplot, draw_scores
from gpupca.plot.colours import Colouring, Tally, colouring
from gpupca.plot.common import blocks, counted, number, percent, shown, spooled, styled_axes
from gpupca.plot.components import is_picture
from gpupca.plot.samples import draw_chart
from gpupca.sources.base import ROWS, Source
from gpupca.transform.diagnostics import Monitor
from gpupca.transform.run import iter_transform

_MAX_LISTED = 500  # components
_SOLVERS = {
    "covariance_eigh": "eigenvectors of the covariance matrix",
    "gram": "eigenvectors of the rows' Gram matrix",
    "full": "QR, then the SVD of R",
    "krylov": "block Krylov iteration",
}
_MISSING = {"raise": "none", "mean": "any were filled with the feature's mean", "drop": "rows with any were left out"}
_LEVEL = 0.99
_COMPONENTS = 4  # that are drawn
_MAX_COLOURINGS = 3
_MAX_TALLIES = 12  # labels that are considered
_MAX_NAMED = 60  # rows
_FARTHEST = 10  # rows that are listed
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
_ARROWS = 12
_PICTURES = 16
_ACROSS = 8  # pictures in a line


class Overview(Monitor):
    """T², Q and the leading scores before whitening."""

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_features, 2 + min(model.n_components, _COMPONENTS)

    def __call__(self, raw: Array) -> Array:
        block, scores = self.split(raw)
        statistics = self.backend.xp.stack([self.t2(scores), self.q(block, scores)], axis=1)
        return self.backend.xp.concatenate([statistics, scores[:, :_COMPONENTS]], axis=1)


@dataclass(frozen=True)
class Rows:
    """What the page needs of every row, from one pass over the numbers and a few over the labels."""

    model: Model
    results: Source  # of Overview
    limits: ControlLimits
    farthest: dict[int, HostArray]  # T² and Q of the rows that go farthest past a limit, by row
    colourings: list[Colouring]
    codes: Source | None  # a column for each colouring
    name_label: str | None  # the label that tells rows apart
    names: dict[int, object]  # of the farthest rows, or of all if they are few

    def cloud(self, components: range, colour: int = 0) -> Cloud:
        n = self.results.shape[0]
        names = [self.names.get(row, row + 1) for row in range(n)] if n <= _MAX_NAMED else None
        cloud = Cloud(self.model, self.results, {index: 2 + index for index in components}, names=names)
        if (codes := self.codes) is None:
            return cloud
        return replace(cloud, colouring=self.colourings[colour], codes=lambda span: codes.block(ROWS, span)[:, colour])


def check_report_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"Cannot write a report to {path}: end its name with .html.")


def write_report(path: PathLike, model: Model, found: Scan, options: Options) -> None:
    """`model` is the fit of `found` with `options`."""
    check_report_name(Path(path))
    rows = _gather(model, found, options)
    shape = image_shape(model, found)
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {function.__name__: function for function in (counted, dimensions, number, percent, shown)}
    importance = Importance.of(model, first=1)
    others = len(found.paths) - 1
    page = pages.from_string(resources.files("gpupca").joinpath("report.html.jinja").read_text("utf-8")).render(
        title=found.paths[0].absolute().name + f" and {counted(others, 'more file')}" * bool(others),
        model=model,
        rows=rows,
        notes=importance.notes,
        level=_LEVEL,
        arrows=_ARROWS,
        correlations=model.center and options.scale is True,
        gridded=rows.results.shape[0] > MAX_MARKS,
        shape=shape,
        shape_is_stated=bool(found.image_shape),
        table=importance.rows()[:_MAX_LISTED],
        figures=_figures(rows, shape),
        read=_what_was_read(model, found, rows.results.shape[0]),
        solved=_how_it_was_solved(model, options, rows.results.shape[0]),
        version=__version__,
    )
    with atomic(path) as draft:
        draft.write_text(page, "utf-8", errors="replace")


def _what_was_read(model: Model, found: Scan, n: int) -> dict[str, str]:
    """Files go by their names alone: the page is for others, and a path may tell whose folder it is."""
    notes = dict.fromkeys(note for part in found.parts for note in part.table.notes)
    facts = {
        "Files" if len(found.paths) > 1 else "File": listed([path.absolute().name for path in found.paths]),
        "Format": found.parts[0].table.kind,
        "Size": f"{counted(n, 'row')}, {counted(model.n_features, 'feature')}",
        "Features": listed(found.feature_names, 12) if found.feature_names else "unnamed",
        "Labels": listed(found.label_names, 12) or "none",
    }
    return facts | ({"Notes": "; ".join(list(notes)[:12])} if notes else {})


def _how_it_was_solved(model: Model, options: Options, n: int) -> dict[str, str]:
    report = model.report
    if options.variance_ratio:
        rule = f"the fewest that hold {100 * options.variance_ratio:g}% of the variance"
    else:
        rule = {None: "all there are", "mle": "by Minka's rule"}.get(options.n_components, "as asked")
    steps = ["centred" if model.center else "not centred", "not scaled" if model.scale is None else "scaled"]
    return {
        "Components": f"{model.n_components:,}, {rule}",
        "Features": ", ".join(steps) + " to unit variance" * (options.scale is True),
        "Missing values": _MISSING[model.missing] + f" ({n - round(model.n_samples):,})" * (model.missing == "drop"),
        "Scores": "whitened" if model.whiten else "not whitened",
        "Method": f"{_SOLVERS.get(report.solver, 'direct')} ({report.solver})",
        "Run": f"on {report.device} in {report.precision}, {report.passes} pass{'es' * (report.passes != 1)}, "
        f"{report.seconds:.2g} s",
        "Accuracy": f"estimated relative error {report.error_estimate:.0e}, where {model.tol:g} is allowed",
    }


def _gather(model: Model, found: Scan, options: Options) -> Rows:
    results = spooled(iter_transform(Overview, model, found, options))
    limits = training_limits(model, _LEVEL)
    n = results.shape[0]
    farthest = _farthest(results, limits)
    name_label, colourings = _label_roles(found, n)
    wanted = np.arange(n) if n <= _MAX_NAMED else np.array(list(farthest), int)
    names = {} if name_label is None else _names(found, name_label, wanted)
    encoded = (np.column_stack([c.encode(chunk[str(c.title)]) for c in colourings]) for chunk in found.label_chunks())
    codes = spooled(encoded) if colourings else None
    return Rows(model, results, limits, farthest, colourings, codes, name_label, names)


def _names(found: Scan, label: str, rows: HostArray) -> dict[int, object]:
    names: dict[int, object] = {}
    chunks = found.label_chunks()
    start = 0
    while len(names) < len(rows):
        values = next(chunks)[label]
        names |= {row: values[row - start] for row in rows.tolist() if 0 <= row - start < len(values)}
        start += len(values)
    return names


def _farthest(results: Source, limits: ControlLimits) -> dict[int, HostArray]:
    t2, q = (limit or np.inf for limit in limits)
    found: list[tuple[float, int, HostArray]] = []
    for span, block in blocks(results):
        excess = np.maximum(block[:, 0] / t2, block[:, 1] / q)
        over = np.flatnonzero(excess > 1)
        rows = over[np.argsort(-excess[over], kind="stable")[:_FARTHEST]]
        found += [(-excess[row], span.start + int(row), block[row, :2].copy()) for row in rows]
        found = sorted(found, key=lambda entry: entry[:2])[:_FARTHEST]
    return {row: statistics for _, row, statistics in found}


def _label_roles(found: Scan, n: int) -> tuple[str | None, list[Colouring]]:
    """The first label that names rows, and the first few that group or measure them."""
    tallies = {name: Tally() for name in found.label_names[:_MAX_TALLIES]}
    for chunk in found.label_chunks():
        for name, tally in tallies.items():
            if tally.complete or tally.numeric:
                tally.add(chunk[name])
    names, groups = [], []
    for name, tally in tallies.items():
        unique = not tally.complete or len(tally.counts) > n / 2
        if unique and (name.lower() in IDENTIFIERS or not tally.continuous):
            names.append(name)
        elif len(tally.counts) > 1:
            groups.append(colouring(tally, name))
    return next(iter(names), None), groups[:_MAX_COLOURINGS]


def _svg(width: float, height: float, draw: Callable[..., object]) -> Markup:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        draw(ax=styled_axes(figure.subplots()))
        text = io.StringIO()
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
    components = model.components[:_COMPONENTS]
    below, aside = (np.mean((components[:, lag:] * components[:, :-lag]).sum(axis=1)) for lag in (side, side // 2))
    return (side, side) if below > max(aside, 0) + 0.4 else None


def _figures(rows: Rows, shape: tuple[int, ...] | None) -> dict[str, list[Markup]]:
    """By the section of the page."""
    model = rows.model
    k = model.n_components
    clouds = [rows.cloud(range(min(k, 2)), colour) for colour in range(max(len(rows.colourings), 1))]
    if k >= 4:
        clouds.append(rows.cloud(range(2, 4)))
    statistics = range(2 if model.tail_norms[0] else 1)
    chart = partial(draw_chart, statistics=rows.results, level=_LEVEL)
    drawn = {
        "scree": [_svg(5.2, 3.5, partial(plot.scree, model))],
        "scores": [_svg(_WIDE, 4.4 if i else 5.4, partial(draw_scores, cloud=cloud)) for i, cloud in enumerate(clouds)],
        "charts": [_svg(_WIDE, 2.4, partial(chart, column=column, limit=rows.limits[column])) for column in statistics],
    }
    if shape:
        lines = math.ceil(min(k, _PICTURES) / _ACROSS)
        pictures = partial(plot.images, model, shape, count=_PICTURES, columns=min(_ACROSS, max(k, 4)))
        return drawn | {"images": [_svg(_WIDE, 1.55 * lines if k > 4 else 2.6, pictures)]}
    if k > 1:
        drawn["biplot"] = [_svg(_WIDE, 7, partial(draw_biplot, cloud=clouds[0], top=_ARROWS))]
    height = min(1 + 0.2 * model.n_features, 3.1)
    drawn["loadings"] = [_svg(_HALF, height, partial(plot.loadings, model, i + 1)) for i in range(min(k, _COMPONENTS))]
    return drawn
