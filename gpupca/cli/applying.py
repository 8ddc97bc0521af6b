"""The commands that apply a saved model to rows."""

import json
import re
import warnings
from pathlib import Path

import click
import numpy as np

from gpupca._types import Array
from gpupca.cli import flags
from gpupca.cli.steps import (
    applying,
    check_outputs,
    feature_names,
    note,
    on_cluster,
    open_data,
    placing_bad_values,
    score_names,
    write_rows,
    write_scores,
)
from gpupca.errors import Message
from gpupca.io import Scan, scan
from gpupca.io.errors import listed
from gpupca.io.writers import output_format
from gpupca.model import Model, load
from gpupca.model.limits import ControlLimits, control_limits, empirical_limits
from gpupca.options import Options
from gpupca.transform.diagnostics import Monitor, for_squares
from gpupca.transform.functions import Reconstruction
from gpupca.transform.run import iter_transform


def _open(model_file: Path, data: tuple[str, ...], output: Path, reading: flags.Keywords) -> tuple[Model, Scan]:
    output_format(output)
    model, found = load(model_file), open_data(data, reading)
    check_outputs([output], [model_file, *found.paths])
    known = set(model.feature_names or ())
    if known and (unused := [name for name in found.feature_names or () if name not in known]):
        note(f"  not among the model's features, so left out: {listed(unused)}")
    return model, found


@click.command(short_help="Write the scores of rows under a saved model.")
@flags.model
@flags.data
@flags.output
@flags.reading
@flags.running
@flags.scheduler
def transform(
    model_file: Path,
    data: tuple[str, ...],
    output: Path,
    reading: flags.Keywords,
    running: flags.Keywords,
    scheduler: str | None,
) -> None:
    """Write the scores of DATA's rows, with their labels. Named columns are matched to MODEL's features by name.

    \b
    Examples:
      gpupca transform model.npz new.csv -o scores.csv
      gpupca transform model.npz shards/ -o scores.parquet --memory 1GB
    """
    options = Options(**running)
    model, found = _open(model_file, data, output, reading)
    write_scores(output, model, on_cluster(found, reading, scheduler, options), options)


@click.command(short_help="Rebuild rows from their scores.")
@flags.model
@click.argument("scores", nargs=-1, required=True)
@flags.output
@flags.reading
@flags.running
def inverse(
    model_file: Path, scores: tuple[str, ...], output: Path, reading: flags.Keywords, running: flags.Keywords
) -> None:
    """Rebuild rows, in the data's own units, from SCORES that MODEL gave.

    \b
    Example:
      gpupca inverse model.npz scores.csv -o denoised.csv
    """
    options, model = Options(**running), load(model_file)
    output_format(output)
    wanted, present = score_names(model), scan(scores, **reading).feature_names or []
    named = not set(wanted).isdisjoint(present)
    if named and not reading["transpose"]:  # Other numbers beside the scores are labels that travelled with them.
        others = [name for name in set(present).difference(wanted) if not re.fullmatch(r"PC\d+", name)]
        reading["labels"] = [*(reading["labels"] or ()), *others]
    found = open_data(scores, reading)
    check_outputs([output], [model_file, *found.paths])
    if (width := found.parts[0].width) != len(wanted):
        raise ValueError(
            f"{found.paths[0]} has {width:,} columns of scores, but {model_file} gives {len(wanted):,}. "
            "Give scores from this model."
        )
    with placing_bad_values(found, wanted, "Fill it, or remove the row."):
        rows = iter_transform(Reconstruction, model, found.matrix(wanted if named else None), options)
        write_rows(output, feature_names(model), rows, found)


@click.command(short_help="Write T2 and Q for each row, and count the alarms.")
@flags.model
@flags.data
@flags.output
@click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.99,
    metavar="P",
    help="The share of normal rows within each limit. [default: 0.99]",
)
@click.option(
    "--limits-from", metavar="FILE", help="Normal rows that the fit has not seen: their quantiles are the limits."
)
@flags.as_json
@flags.reading
@flags.running
def monitor(
    model_file: Path,
    data: tuple[str, ...],
    output: Path,
    level: float,
    limits_from: str | None,
    as_json: bool,
    reading: flags.Keywords,
    running: flags.Keywords,
) -> None:
    """Check DATA's rows against MODEL: Hotelling's T2 within its components, and the squared residual Q outside.

    The output has T2, Q, T2_alarm and Q_alarm for each row. An alarm is 1 above the control limit.
    Rows that the model drops for their gaps are not checked, and are counted apart.

    \b
    Example:
      gpupca fit normal.csv --scale -k 11 -o model.npz
      gpupca monitor model.npz today.csv -o alarms.csv
    """
    options = Options(**running)
    model, found = _open(model_file, data, output, reading)
    model = for_squares(model)
    if limits_from is None:
        limits = _gaussian_limits(model, level)
    else:
        normal = open_data([limits_from], reading)
        check_outputs([output], normal.paths)
        with applying(model, normal):
            limits = empirical_limits(model, iter_transform(Monitor, model, normal, options), level)
    counts = np.zeros(3, int)  # of each alarm, and of unchecked rows

    def with_alarms(piece: Array) -> Array:
        alarms = piece > np.array(limits)
        counts[:] += *alarms.sum(axis=0), np.isnan(piece).any(axis=1).sum()
        return np.hstack([piece, np.where(np.isnan(piece), piece, alarms)])

    with applying(model, found):
        pieces = map(with_alarms, iter_transform(Monitor, model, found, options))
        rows = write_rows(output, ["T2", "Q", "T2_alarm", "Q_alarm"], pieces, found)
    *alarms, unchecked = counts.tolist()
    checked = rows - unchecked
    facts: flags.Keywords = {"n_samples": rows, "n_checked": checked, "n_unchecked": unchecked, "level": level}
    lines = []
    for name, limit, count in zip(("T2", "Q"), limits, alarms, strict=True):
        facts |= {f"{name.lower()}_limit": limit, f"{name.lower()}_alarms": count}
        share = count / max(checked, 1)
        lines.append(f"{name}: {count:,} of {checked:,} rows ({share:.2%}) are above the {level:g} limit, {limit:.8g}")
    if unchecked:
        lines.append(f"Not checked: {unchecked:,} of {rows:,} rows, which have gaps")
    click.echo(json.dumps(facts) if as_json else "\n".join(lines))


def _gaussian_limits(model: Model, level: float) -> ControlLimits:
    with warnings.catch_warnings(record=True, action="always") as caught:
        limits = control_limits(model, level)
    for warning in caught:
        note(Message("Warning: ", str(warning.message)))
    return limits
