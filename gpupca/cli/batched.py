"""`gpupca fit --batched`."""

import json
from dataclasses import asdict
from pathlib import Path

import click
import numpy as np

from gpupca.batched import BatchedPCA
from gpupca.cli.flags import Keywords
from gpupca.cli.steps import check_outputs, note
from gpupca.errors import BadValue
from gpupca.io import scan

_MOST_ROWS = 20
_SUFFIXES = {"-o": ".npz", "--scores": ".npy"}


def fit_batch(data: tuple[str, ...], reading: Keywords, settings: Keywords, flags: Keywords, as_json: bool) -> None:
    """`settings` are the engine's options, and `flags` the command's other values, by flag."""
    for flag, value in flags.items():
        if value and flag not in _SUFFIXES:
            raise ValueError(f"--batched cannot be combined with {flag}. Leave one of them out.")
        if value and value.suffix.lower() != _SUFFIXES[flag]:
            raise ValueError(f"Cannot write {value} for a batch: end its name with {_SUFFIXES[flag]}.")
    found = scan(data, **reading)
    check_outputs(map(flags.get, _SUFFIXES), found.paths)
    settings = {name.replace("solver", "svd_solver"): value for name, value in settings.items() if name != "threads"}
    try:
        pca = BatchedPCA(**settings).fit(found)
    except BadValue as bad:
        raise ValueError(str(bad).replace('missing="mean" or missing="drop"', "--missing mean or drop")) from bad
    _write(pca, found, flags["-o"], flags["--scores"])
    click.echo(_json(pca) if as_json else _table(pca))


def _write(pca: BatchedPCA, found: object, model: Path | None, scores: Path | None) -> None:
    if model:
        pca.save(model)
        note(f"Wrote the models to {model}")
    if scores:
        pca.transform(found, out=scores)
        note(f"Wrote the scores to {scores}")


def _json(pca: BatchedPCA) -> str:
    names = ("n_samples", "n_components", "explained_variance", "explained_variance_ratio")
    facts = {name: getattr(pca, f"{name}_").tolist() for name in names}
    shape = pca.n_components_.shape
    return json.dumps({"batch_shape": shape, "n_features": pca.n_features_in_, **facts, "report": asdict(pca.report_)})


def _table(pca: BatchedPCA) -> str:
    """Each component's share of the variance, across the members."""
    shares = pca.explained_variance_ratio_.reshape(pca.n_components_.size, -1)
    rows = {f"PC{number}": column for number, column in enumerate(shares.T[:_MOST_ROWS], 1)}
    rows["all kept"] = shares.sum(axis=1)
    title = (
        f"{len(shares):,} matrices of {_span(pca.n_samples_)} samples x {pca.n_features_in_:,} features, "
        f"keeping {_span(pca.n_components_)} component{'s' * (shares.shape[1] > 1)}"
    )
    lines = [
        f"{name:8}" + "".join(f"{share:9.2%}" for share in np.quantile(column, [0, 0.5, 1]))
        for name, column in rows.items()
    ]
    return "\n".join([title, f"{'share':8}{'least':>9}{'median':>9}{'most':>9}", *lines, str(pca.report_)])


def _span(counts: np.ndarray) -> str:
    return " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))
