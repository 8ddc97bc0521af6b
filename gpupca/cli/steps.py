"""The steps that the commands share: check the outputs, open the data, and write rows."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from gpupca.cli.flags import Keywords, with_flags
from gpupca.errors import BadValue, require
from gpupca.io import Scan, scan
from gpupca.io.errors import LeftOutWarning
from gpupca.io.writers import output_format
from gpupca.model import Model
from gpupca.model.export import export
from gpupca.options import Options
from gpupca.transform.functions import Scores
from gpupca.transform.run import write_table


def note(text: str) -> None:
    click.echo(with_flags(text), err=True)


def open_data(data: Sequence[str], reading: Keywords) -> Scan:
    """Print what is read; and when the command ends, what a pass over it has found to leave out."""
    context = click.get_current_context()
    context.with_resource(warnings.catch_warnings(action="ignore", category=LeftOutWarning))
    found = scan(data, **reading)
    summary = found.summary()
    note(f"Reading {summary}")

    @context.call_on_close
    def note_the_rest() -> None:
        for line in found.left_out:
            if line not in summary:
                note(line)

    return found


def on_cluster(found: Scan, reading: Keywords, scheduler: str | None, options: Options) -> Scan:
    """With a scheduler, the files as its workers read them. The connection lasts as long as the command."""
    if scheduler is None:
        return found
    require("distributed", "dask")
    from gpupca.cli import cluster

    click.get_current_context().with_resource(cluster.connected(scheduler, options))
    return cluster.RemoteScan(found, reading)


def check_outputs(outputs: Iterable[Path | None], inputs: Sequence[Path]) -> None:
    """Before any work: each can be written, and none is an input or another output."""
    seen: set[Path] = set()
    for path in filter(None, outputs):
        target = path.resolve()
        if not target.parent.is_dir():
            raise ValueError(f"Cannot write {path}: there is no folder {target.parent}.")
        if not os.access(target.parent, os.W_OK):
            raise ValueError(f"Cannot write {path}: the folder {target.parent} is read-only.")
        if target.exists() and any(target.samefile(given) or given.resolve() in target.parents for given in inputs):
            raise ValueError(f"Cannot write {path}: it is an input. Give another name.")
        if target in seen:
            raise ValueError(f"{path} is given for two outputs. Give each its own name.")
        seen.add(target)


@contextmanager
def placing_bad_values(found: Scan, names: Sequence[str] | None, hint: str) -> Iterator[None]:
    """Say where a NaN or an infinity is in the user's terms. `hint` is the advice for a NaN."""
    try:
        yield
    except BadValue as bad:
        chosen = found.parts[0].features
        column = repr(names[bad.column]) if names else f"{(bad.column if chosen is None else chosen[bad.column]) + 1:,}"
        problem = f"is missing. {hint}" if math.isnan(bad.value) else "is infinite. Correct it, or remove the row."
        raise ValueError(f"{found.locate(bad.row)}, column {column}: the value {problem}") from bad


@contextmanager
def applying(model: Model, found: Scan) -> Iterator[None]:
    names = model.feature_names
    if names is None and (width := found.parts[0].width) != model.n_features:
        raise ValueError(
            f"{found.paths[0]} has {width:,} columns of numbers, but the model has {model.n_features:,} features. "
            "Give the --columns, --drop, --labels or --transpose that the fit was given."
        )
    hint = "Fill it, or fit the model with --missing mean or --missing drop."
    with placing_bad_values(found, names or found.feature_names, hint):
        yield


def save_model(model: Model, path: Path) -> None:
    export(model, path)
    note(f"Wrote the model to {path}")


def write_scores(path: Path, model: Model, found: Scan, options: Options) -> None:
    with applying(model, found):
        if found.is_remote and output_format(path) == ".npy":
            from gpupca.cli.cluster import write_on_workers

            n_rows = write_on_workers(path, model, found, options)
        else:
            n_rows = write_table(Scores, model, found, options, path, found.label_chunks())
    note_written(path, n_rows, Scores.widths(model)[1], found)


def note_written(path: Path, n_rows: int, n_columns: int, found: Scan) -> None:
    loses_labels = found.label_names and output_format(path) == ".npy"
    remark = " (a .npy holds no labels; .csv and .parquet do)" if loses_labels else ""
    note(f"Wrote {n_rows:,} rows x {n_columns:,} to {path}{remark}")
