"""A model for other programs: `gpupca export`."""

from pathlib import Path

import click
import numpy as np

from gpupca.cli import flags
from gpupca.cli.steps import check_outputs, component_names, feature_names, note
from gpupca.files import atomic
from gpupca.io import write
from gpupca.model import Model, load, save


def check_model_name(path: Path) -> None:
    if path.suffix.lower() not in _SAVERS:
        raise ValueError(
            f"Cannot write a model to {path}: end its name with .npz, or with .mat or .csv to export it. "
            "Scores are written by --scores."
        )


def save_model(model: Model, path: Path) -> None:
    _SAVERS[path.suffix.lower()](model, path)
    note(f"Wrote the model to {path}")


def _to_mat(model: Model, path: Path) -> None:
    """Under the names that MATLAB's `pca` gives its results."""
    import scipy.io

    if model.components.size * 8 >= 2**31:
        raise ValueError(f"Cannot write {path}: MATLAB reads no variable of 2 GB from this format. Save it as .npz.")
    variables = {
        "coeff": model.components.T.astype(np.float64),
        "latent": model.variances[:, None],
        "explained": 100 * model.ratios[:, None],
        "mu": model.centre,
        "sigma": model.divisors,
        "n": float(model.n_samples),
    }
    if model.feature_names:
        variables["names"] = np.array(model.feature_names, object)
    with atomic(path) as draft, draft.open("wb") as file:
        scipy.io.savemat(file, variables)


def _to_csv(model: Model, path: Path) -> None:
    """One row for each feature, then two that describe the components."""
    features = np.column_stack([model.centre, model.divisors, model.components.T])
    shares = np.hstack([np.full((2, 2), np.nan), [model.variances, model.ratios]])
    names = np.array([*feature_names(model), "(variance)", "(share of variance)"], object)
    write(path, ["center", "scale", *component_names(model)], [features, shares], [{"feature": names}])


_SAVERS = {".npz": save, ".mat": _to_mat, ".csv": _to_csv}


@click.command(short_help="Write a saved model as .mat or .csv.")
@flags.model
@click.option("-o", "--output", type=flags.FILE, required=True, help="A .mat or .csv file.")
def export(model_file: Path, output: Path) -> None:
    """Write MODEL for MATLAB, Octave, R or a spreadsheet. Scores, before whitening, are (x - center) / scale * axes.

    \b
    Examples:
      gpupca export model.npz -o model.mat
      gpupca export model.npz -o axes.csv
    """
    check_model_name(output)
    model = load(model_file)
    check_outputs([output], [model_file])
    save_model(model, output)
