"""The commands that apply a saved model to rows."""

import json
import re
from pathlib import Path

import click
import numpy as np

from gpupca._types import HostArray
from gpupca.cli import flags, steps
from gpupca.cli.flags import Keywords, Paths
from gpupca.cli.steps import applying, check_outputs, note, note_written, open_data
from gpupca.io import Scan, scan, write
from gpupca.io.errors import listed
from gpupca.io.writers import output_format
from gpupca.model import Model, load
from gpupca.model.export import score_names
from gpupca.model.limits import control_limits, empirical_limits
from gpupca.options import Options
from gpupca.transform.diagnostics import Monitor, for_squares
from gpupca.transform.functions import Reconstruction
from gpupca.transform.run import iter_transform, write_table

_MONITOR_COLUMNS = ["T2", "Q", "T2_alarm", "Q_alarm"]
_PROBABILITY = click.FloatRange(0, 1, min_open=True, max_open=True)


def _open(model_file: Path, data: Paths, output: Path, reading: Keywords) -> tuple[Model, Scan]:
    output_format(output)
    model = load(model_file)
    found = open_data(data, reading)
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
    model_file: Path, data: Paths, output: Path, reading: Keywords, running: Keywords, scheduler: str | None
) -> None:
    """Write the scores of DATA's rows, with their labels. Named columns are matched to MODEL's features by name.

    \b
    Examples:
      gpupca transform model.npz new.csv -o scores.csv
      gpupca transform model.npz shards/ -o scores.parquet --memory 1GB
    """
    options = Options(**running)
    model, found = _open(model_file, data, output, reading)
    steps.write_scores(output, model, steps.on_cluster(found, reading, scheduler, options), options)


@click.command(short_help="Rebuild rows from their scores.")
@flags.model
@click.argument("scores", nargs=-1, required=True)
@flags.output
@flags.reading
@flags.running
def inverse(model_file: Path, scores: Paths, output: Path, reading: Keywords, running: Keywords) -> None:
    """Rebuild rows, in the data's own units, from SCORES that MODEL gave.

    \b
    Example:
      gpupca inverse model.npz scores.csv -o denoised.csv
    """
    options = Options(**running)
    model = load(model_file)
    output_format(output)
    wanted = score_names(model)
    present = scan(scores, **reading).feature_names or []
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
    with steps.placing_bad_values(found, wanted, "Fill it, or remove the row."):
        matrix = found.matrix(wanted if named else None)
        n_rows = write_table(Reconstruction, model, matrix, options, output, found.label_chunks())
    note_written(output, n_rows, model.n_features, found)


@click.command(short_help="Write T2 and Q for each row, and count the alarms.")
@flags.model
@flags.data
@flags.output
@click.option("--level", type=_PROBABILITY, default=0.99, metavar="P", help="Each limit's quantile. [default: 0.99]")
@click.option("--limits-from", metavar="FILE", help="Normal rows not seen in the fit: their quantiles are the limits.")
@flags.as_json
@flags.reading
@flags.running
def monitor(
    model_file: Path,
    data: Paths,
    output: Path,
    level: float,
    limits_from: str | None,
    as_json: bool,
    reading: Keywords,
    running: Keywords,
) -> None:
    """Check DATA's rows against MODEL: Hotelling's T2 within its components, and the squared residual Q outside.

    The output has T2, Q, T2_alarm and Q_alarm for each row. An alarm is 1 above the control limit.
    Rows that the model drops for their missing values are not checked, and are counted apart.

    \b
    Example:
      gpupca fit normal.csv --scale -k 11 -o model.npz
      gpupca monitor model.npz today.csv -o alarms.csv
    """
    options = Options(**running)
    model, found = _open(model_file, data, output, reading)
    model = for_squares(model)
    if limits_from is None:
        limits = control_limits(model, level)
    else:
        normal = open_data([limits_from], reading)
        check_outputs([output], normal.paths)
        with applying(model, normal):
            limits = empirical_limits(model, iter_transform(Monitor, model, normal, options), level)
    counts = np.zeros(3, int)  # of each alarm, and of unchecked rows

    def with_alarms(piece: HostArray) -> HostArray:
        alarms = piece > np.array(limits)
        counts[:] += *alarms.sum(axis=0), np.isnan(piece).any(axis=1).sum()
        return np.hstack([piece, np.where(np.isnan(piece), piece, alarms)])

    with applying(model, found):
        pieces = map(with_alarms, iter_transform(Monitor, model, found, options))
        rows = write(output, _MONITOR_COLUMNS, pieces, found.label_chunks())
    note_written(output, rows, len(_MONITOR_COLUMNS), found)
    *alarms, unchecked = counts.tolist()
    checked = rows - unchecked
    facts: Keywords = {"n_samples": rows, "n_checked": checked, "n_unchecked": unchecked, "level": level}
    lines = []
    for name, limit, count in zip(("T2", "Q"), limits, alarms, strict=True):
        facts |= {f"{name.lower()}_limit": limit, f"{name.lower()}_alarms": count}
        ratio = count / max(checked, 1)
        lines.append(f"{name}: {count:,} of {checked:,} rows ({ratio:.2%}) are above the {level:g} limit, {limit:.8g}")
    if unchecked:
        lines.append(f"Not checked: {unchecked:,} of {rows:,} rows, which have missing values")
    click.echo(json.dumps(facts) if as_json else "\n".join(lines))
