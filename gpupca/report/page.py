"""The words and tables of the page, and the file."""

from importlib import resources
from pathlib import Path

import jinja2

from gpupca import __version__
from gpupca.files import PathLike, atomic
from gpupca.io import Scan
from gpupca.io.errors import dimensions, listed
from gpupca.model import Model
from gpupca.model.output import notes as model_notes
from gpupca.options import Options
from gpupca.plot.cloud import MOST_MARKS
from gpupca.plot.style import counted, number, percent, shown
from gpupca.report.drawing import ARROWS, figures, image_shape
from gpupca.report.gathering import LEVEL, gather

_MOST_LISTED = 500  # components
_SOLVERS = {
    "covariance_eigh": "eigenvectors of the covariance matrix",
    "gram": "eigenvectors of the rows' Gram matrix",
    "full": "QR, then the SVD of the triangle",
    "krylov": "block Krylov iteration",
}
_GAPS = {"raise": "none", "mean": "any were filled with the feature's mean", "drop": "rows with any were left out"}


def check_report_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"Cannot write a report to {path}: end its name with .html.")


def write_report(path: PathLike, model: Model, found: Scan, options: Options) -> None:
    """`model` is the fit of `found` with `options`."""
    check_report_name(Path(path))
    rows, shape = gather(model, found, options), image_shape(model, found)
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {function.__name__: function for function in (counted, dimensions, number, percent, shown)}
    shares, others = model.ratios, len(found.paths) - 1
    page = pages.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8")).render(
        title=found.paths[0].absolute().name + f" and {counted(others, 'more file')}" * bool(others),
        model=model,
        rows=rows,
        notes=model_notes(model, first=1),
        level=LEVEL,
        arrows=ARROWS,
        correlations=model.center and options.scale is True,
        gridded=rows.results.shape[0] > MOST_MARKS,
        shape=shape,
        shape_is_stated=bool(found.image_shape),
        table=list(
            zip(range(1, _MOST_LISTED + 1), model.component_std, model.variances, shares, shares.cumsum(), strict=False)
        ),
        figures=figures(rows, shape),
        read=_what_was_read(model, found, rows.results.shape[0]),
        solved=_how_it_was_solved(model, options, rows.results.shape[0]),
        version=__version__,
    )
    with atomic(path) as draft:
        draft.write_text(page, "utf-8", errors="replace")


def _what_was_read(model: Model, found: Scan, n: int) -> dict[str, str]:
    """Files go by their names alone: the page is for others, and a path may tell whose folder it is."""
    first = found.parts[0]
    notes = dict.fromkeys(note for part in found.parts for note in part.table.notes)
    facts = {
        "Files" if len(found.paths) > 1 else "File": listed([path.absolute().name for path in found.paths]),
        "Format": first.table.kind,
        "Size": f"{counted(n, 'row')}, {counted(model.n_features, 'feature')}",
        "Features": listed(found.feature_names, 12) if found.feature_names else "unnamed",
        "Labels": listed(found.label_names, 12) or "none",
    }
    return facts | ({"Notes": "; ".join(list(notes)[:12])} if notes else {})


def _how_it_was_solved(model: Model, options: Options, n: int) -> dict[str, str]:
    report, wanted = model.report, options.n_components
    if options.variance_ratio:
        rule = f"the fewest that hold {100 * options.variance_ratio:g}% of the variance"
    else:
        rule = {None: "all there are", "mle": "by Minka's rule"}.get(wanted, "as asked")
    steps = ["centred" if model.center else "not centred", "not scaled" if model.scale is None else "scaled"]
    return {
        "Components": f"{model.n_components:,}, {rule}",
        "Features": ", ".join(steps) + " to unit variance" * (options.scale is True),
        "Gaps": _GAPS[model.missing] + f" ({n - round(model.n_samples):,})" * (model.missing == "drop"),
        "Scores": "whitened" if model.whiten else "not whitened",
        "Method": f"{_SOLVERS.get(report.solver, 'direct')} ({report.solver})",
        "Run": f"on {report.device} in {report.precision}, {report.passes} pass{'es' * (report.passes != 1)}, "
        f"{report.seconds:.2g} s",
        "Accuracy": f"estimated relative error {report.error_estimate:.0e}, where {model.tol:g} is allowed",
    }
