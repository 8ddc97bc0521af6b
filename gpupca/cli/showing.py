"""Models in words: the variance table, `gpupca info` and `gpupca devices`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click
import numpy as np

from gpupca.backends.devices import describe as describe_devices
from gpupca.cli import flags
from gpupca.cli.steps import component_names, feature_names
from gpupca.io import scan
from gpupca.io.errors import listed
from gpupca.io.npz import is_model
from gpupca.model import Model, load
from gpupca.model.output import notes

_MOST_ROWS, _MOST_AXES = 20, 6


def variance_table(model: Model) -> str:
    shares, k = model.ratios, model.n_components
    rows = [
        [name, f"{variance:.7g}", f"{share:.2%}", f"{held:.2%}"]
        for name, variance, share, held in zip(
            component_names(model), model.variances, shares, shares.cumsum(), strict=True
        )
    ]
    if k > _MOST_ROWS:
        rows[_MOST_ROWS - 4 : -3] = [["...", "", "", ""]]
    steps = {"not centred": not model.center, "scaled": model.scale is not None, "whitened": model.whiten}
    steps["gaps filled with means"] = model.missing == "mean"
    title = ", ".join([f"{model.n_samples:,.0f} samples x {model.n_features:,} features", *filter(steps.get, steps)])
    table = _aligned([["", "variance", "share", "cumulative"], *rows])
    held = f"{k:,} component{'s hold' if k > 1 else ' holds'} {shares.sum():.2%} of the variance"
    return "\n".join([f"{title}: {held}", table, repr(model.report), *notes(model, first=1)])


def axes_table(model: Model) -> str:
    """The leading axes, on the features that weigh most in them."""
    axes, names = model.components[:_MOST_AXES], feature_names(model)
    shown = np.sort(np.argsort(-abs(axes).max(axis=0), kind="stable")[:_MOST_ROWS])
    rows = [[listed([names[j]]), *(f"{weight:.4f}" for weight in axes[:, j])] for j in shown]
    corner = "" if len(shown) == model.n_features else f"{len(shown)} of {model.n_features:,} features"
    return _aligned([[corner, *component_names(model)[:_MOST_AXES]], *rows])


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
        return click.echo(model_json(model) if as_json else f"{variance_table(model)}\n\n{axes_table(model)}")
    found = scan(paths, **reading)
    n, d = found.shape
    facts = {"n_samples": n, "n_features": d, "feature_names": found.feature_names, "label_names": found.label_names}
    return click.echo(json.dumps(facts) if as_json else found.summary())


@click.command(short_help="List the devices that can be used.")
def devices() -> None:
    """List the CPU and each CUDA card, or say why CUDA cannot be used.

    \b
    Example:
      gpupca devices
    """
    click.echo("\n".join(describe_devices()))
