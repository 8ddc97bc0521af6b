"""Models in words: the variance table, `gpupca info`, `gpupca export` and `gpupca devices`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click
import numpy as np

import gpupca
from gpupca._types import HostArray
from gpupca.backends.devices import describe as describe_devices
from gpupca.cli import flags
from gpupca.cli.steps import check_outputs, save_model
from gpupca.io import scan
from gpupca.io.errors import listed
from gpupca.io.npy import is_model
from gpupca.model import Model, load
from gpupca.model.export import component_names, feature_names
from gpupca.model.output import Importance, notes

_MAX_ROWS = 20
_LAST_ROWS = 3  # that are shown after those left out
_MAX_COLUMNS = 6


def variance_table(model: Model) -> str:
    importance = Importance.of(model, first=1)
    k = model.n_components
    rows = [[name, f"{var:.7g}", f"{ratio:.2%}", f"{total:.2%}"] for name, _, var, ratio, total in importance.rows()]
    if k > _MAX_ROWS:
        rows[_MAX_ROWS - _LAST_ROWS - 1 : -_LAST_ROWS] = [["...", "", "", ""]]
    steps = {"not centred": not model.center, "scaled": model.scale is not None, "whitened": model.whiten}
    steps["missing values filled with means"] = model.missing == "mean"
    title = ", ".join([f"{model.n_samples:,.0f} samples x {model.n_features:,} features", *filter(steps.get, steps)])
    table = _aligned([["", "variance", "share", "cumulative"], *rows])
    held = f"{k:,} component{'s hold' if k > 1 else ' holds'} {model.ratios.sum():.2%} of the variance"
    return "\n".join([f"{title}: {held}", table, repr(model.report), *importance.notes])


def components_table(model: Model) -> str:
    """The leading components, on the features that weigh most in them."""
    components = model.components[:_MAX_COLUMNS]
    names = feature_names(model)
    shown = np.sort(np.argsort(-abs(components).max(axis=0), kind="stable")[:_MAX_ROWS])
    rows = [[listed([names[j]]), *(f"{weight:.4f}" for weight in components[:, j])] for j in shown]
    corner = "" if len(shown) == model.n_features else f"{len(shown)} of {model.n_features:,} features"
    return _aligned([[corner, *component_names(model)[:_MAX_COLUMNS]], *rows])


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows)


def model_json(model: Model) -> str:
    return json.dumps(
        {
            "n_samples": int(model.n_samples) if model.n_samples % 1 == 0 else model.n_samples,
            "n_features": model.n_features,
            "n_components": model.n_components,
            "explained_variance": model.variances.tolist(),
            "explained_variance_ratio": model.ratios.tolist(),
            "total_variance": model.total_variance,
            "feature_names": model.feature_names,
            "report": asdict(model.report),
            "notes": notes(model, first=1),
        }
    )


def batch_table(pca: "gpupca.BatchedPCA") -> str:
    """Each component's variance ratio, across the matrices."""
    ratios = pca.explained_variance_ratio_.reshape(pca.n_components_.size, -1)
    rows = {f"PC{number}": column for number, column in enumerate(ratios.T[:_MAX_ROWS], 1)}
    rows["all kept"] = ratios.sum(axis=1)
    lines = [
        f"{len(ratios):,} matrices of {_range(pca.n_samples_)} samples x {pca.n_features_in_:,} features, "
        f"keeping {_range(pca.n_components_)} component{'s' * (ratios.shape[1] > 1)}",
        f"{'share':8}{'least':>9}{'median':>9}{'most':>9}",
    ]
    for name, column in rows.items():
        lines.append(f"{name:8}{column.min():9.2%}{np.median(column):9.2%}{column.max():9.2%}")
    return "\n".join([*lines, str(pca.report_)])


def _range(counts: HostArray) -> str:
    return " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))


def batch_json(pca: "gpupca.BatchedPCA") -> str:
    names = ("n_samples", "n_components", "explained_variance", "explained_variance_ratio")
    facts = {name: getattr(pca, f"{name}_").tolist() for name in names}
    shape = pca.n_components_.shape
    return json.dumps({"batch_shape": shape, "n_features": pca.n_features_in_, **facts, "report": asdict(pca.report_)})


@click.command(short_help="Describe a model, or say how a data file is read.")
@click.argument("paths", metavar="MODEL_OR_DATA...", nargs=-1, required=True)
@flags.as_json
@flags.reading
def info(paths: tuple[str, ...], as_json: bool, reading: flags.Keywords) -> None:
    """Describe a saved model, or say how data would be read: its shape, header, features and labels.

    \b
    Examples:
      gpupca info model.npz
      gpupca info samples.csv --drop batch
    """
    if len(paths) == 1 and is_model(Path(paths[0])):
        model = load(paths[0])
        return click.echo(model_json(model) if as_json else f"{variance_table(model)}\n\n{components_table(model)}")
    found = scan(paths, **reading)
    n, d = found.shape
    facts = {"n_samples": n, "n_features": d, "feature_names": found.feature_names, "label_names": found.label_names}
    return click.echo(json.dumps(facts) if as_json else found.summary())


@click.command(short_help="Write a saved model as .mat or .csv.")
@flags.model
@click.option("-o", "--output", type=flags.FILE, required=True, help="A .mat or .csv file.")
def export(model_file: Path, output: Path) -> None:
    """Write MODEL for MATLAB, Octave, R or a spreadsheet. Unwhitened scores are (x - center) / scale * components.

    \b
    Examples:
      gpupca export model.npz -o model.mat
      gpupca export model.npz -o components.csv
    """
    model = load(model_file)
    check_outputs([output], [model_file])
    save_model(model, output)


@click.command(short_help="List the devices that can be used.")
def devices() -> None:
    """List the CPU and each CUDA GPU, or say why CUDA cannot be used.

    \b
    Example:
      gpupca devices
    """
    click.echo("\n".join(describe_devices()))
