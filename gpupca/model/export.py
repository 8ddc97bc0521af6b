"""A model for other programs, and the names that head the columns of written results."""

from pathlib import Path

import numpy as np

from gpupca.files import PathLike, atomic
from gpupca.io import write
from gpupca.model import Model, save

_MAT_BYTES = 2**31  # MATLAB reads no larger variable from the format that SciPy writes.


def component_names(model: Model) -> list[str]:
    return [f"PC{number}" for number in range(1, model.n_components + 1)]


def feature_names(model: Model) -> list[str]:
    return list(model.feature_names or (f"feature_{number}" for number in range(1, model.n_features + 1)))


def score_names(model: Model) -> list[str]:
    return feature_names(model) if model.whiten == "zca" else component_names(model)


def export(model: Model, path: PathLike) -> None:
    """In the format that the extension names. Only .npz can be loaded again."""
    path = Path(path)
    check_model_name(path)
    _WRITERS[path.suffix.lower()](model, path)


def check_model_name(path: Path, hint: str = "") -> None:
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"Cannot write a model to {path}: end its name with .npz, or .mat or .csv to export it.{hint}")


def _to_mat(model: Model, path: Path) -> None:
    """Under the names that MATLAB's `pca` gives its results."""
    import scipy.io

    if model.components.size * 8 >= _MAT_BYTES:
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
    variances = np.hstack([np.full((2, 2), np.nan), [model.variances, model.ratios]])
    names = np.array([*feature_names(model), "(variance)", "(share of variance)"], object)
    write(path, ["center", "scale", *component_names(model)], [features, variances], [{"feature": names}])


_WRITERS = {".npz": save, ".mat": _to_mat, ".csv": _to_csv}
