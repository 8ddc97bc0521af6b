"""`gpupca fit` and `gpupca demo`."""

import contextlib
import json
from pathlib import Path

import click

import gpupca
from gpupca import datasets
from gpupca.cli import flags, showing, steps
from gpupca.cli.flags import Keywords, Paths
from gpupca.cli.steps import check_outputs, note, on_cluster, open_data, placing_bad_values
from gpupca.fit.dry_run import describe, describe_stream
from gpupca.fit.run import fit as fit_model
from gpupca.io import Scan, scan
from gpupca.io.writers import output_format
from gpupca.model import Model
from gpupca.model.export import check_model_name
from gpupca.options import SOLVERS, Options
from gpupca.sources.base import Source
from gpupca.sources.dense import ArraySource

_DOMINANT_RATIO = 0.9  # of the variance in one feature, above which its units are in doubt


def _check_names(outputs: Keywords) -> None:
    if outputs["output"]:
        check_model_name(outputs["output"], " Scores are written by --scores.")
    if outputs["scores"]:
        output_format(outputs["scores"])
    if outputs["report"]:
        from gpupca.report import check_report_name  # It loads matplotlib.

        check_report_name(outputs["report"])


def _write(outputs: Keywords, model: Model, found: Scan, options: Options) -> None:
    if outputs["output"]:
        steps.save_model(model, outputs["output"])
    if outputs["scores"]:
        steps.write_scores(outputs["scores"], model, found, options)
    if outputs["report"]:
        from gpupca.report import write_report

        with steps.applying(model, found):
            write_report(outputs["report"], model, found, options)
        note(f"Wrote the report to {outputs['report']}")


def _components(_: click.Context, __: click.Parameter, text: str) -> int | float | str | None:
    if text in ("all", "mle", "100%"):
        return text if text == "mle" else None
    with contextlib.suppress(ValueError):
        k = int(text) if text.isdecimal() else float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if k >= 1 if isinstance(k, int) else 0 < k < 1:
            return k
    raise click.BadParameter(f"give a count such as 10, a fraction such as 0.95 or 95%, 'mle' or 'all', not {text!r}.")


_K_HELP = "A count, a fraction of the variance, 'mle' or 'all'. [default: 0.95]"
_outputs = flags.group(
    "outputs",
    {
        "-o --output": {"type": flags.FILE, "help": "Save the model as .npz, or export it as .mat or .csv."},
        "--scores": {"type": flags.FILE, "help": "Write the scores as .csv, .tsv, .csv.gz, .parquet or .npy."},
        "--report": {"type": flags.FILE, "help": "Write one .html page with figures, to look at or to send on."},
    },
)
_method = flags.group(
    "method",
    {
        "-k --components": {"default": "0.95", "metavar": "K", "callback": _components, "help": _K_HELP},
        "--scale": {"is_flag": True, "help": "Give each feature unit variance. Use it when their units differ."},
        "--center/--no-center": {"default": True, "help": "Subtract each feature's mean. [default: do]"},
        "--whiten": {"is_flag": True, "help": "Give each score unit variance."},
        "--missing": {
            "type": click.Choice(["raise", "mean", "drop"]),
            "default": "raise",
            "help": "At a missing value: stop, fill in the column's mean, or leave the row out. [default: raise]",
        },
        "--solver": {
            "type": click.Choice(list(SOLVERS)),
            "default": "auto",
            "metavar": "NAME",
            "help": "auto, covariance_eigh, gram, full or krylov.",
        },
        "--tol": {"type": float, "help": "Relative error allowed. [default: 1e-4 or 1e-8, by the data's type]"},
    },
)


@click.command(short_help="Fit a model, and print its variance table.")
@flags.data
@_method
@_outputs
@click.option("--batched", is_flag=True, help="Fit one model to each matrix of a file with 3 or more axes.")
@flags.as_json
@click.option("--dry-run", is_flag=True, help="Print the plan and its peak memory, and stop.")
@flags.reading
@flags.running
@flags.scheduler
def fit(
    data: Paths,
    method: Keywords,
    outputs: Keywords,
    batched: bool,
    as_json: bool,
    dry_run: bool,
    reading: Keywords,
    running: Keywords,
    scheduler: str | None,
) -> None:
    """Fit a model to DATA: files, folders or patterns, with samples in rows.

    It reads delimited text, .npy, .npz, Parquet, HDF5, Zarr, .h5ad, .mat, .mtx and Cell Ranger folders.

    \b
    Examples:
      gpupca fit samples.csv --scale --scores scores.csv --report report.html
      gpupca fit images.npy -k 50 -o model.npz
      gpupca fit genes.tsv --transpose --missing mean -k 10
      gpupca fit 'shards/*.parquet' -k 128 --memory 2GB -o model.npz
    """
    method["n_components"] = method.pop("components")
    if batched:
        unsupported = {"--report": outputs["report"], "--dry-run": dry_run, "--scheduler": scheduler}
        if flag := next(filter(unsupported.get, unsupported), None):
            raise ValueError(f"--batched cannot be combined with {flag}. Leave one of them out.")
        pca = _fit_batch(data, reading, method | running, outputs["output"], outputs["scores"])
        return click.echo(showing.batch_json(pca) if as_json else showing.batch_table(pca))
    options = Options(**method, **running)
    _check_names(outputs)
    found = open_data(data, reading)
    check_outputs(outputs.values(), found.paths)
    found = on_cluster(found, reading, scheduler, options)
    if dry_run:
        plan = _plan(found, options)
        facts = dict(zip(("n_samples", "n_features"), found.shape, strict=True), plan=plan)
        return click.echo(json.dumps(facts) if as_json else plan)
    with placing_bad_values(found, found.feature_names, "Say --missing mean or --missing drop, or --drop the column."):
        model = fit_model(found, options)
    found.check_unchanged()  # On a cluster, each pass opens the files anew.
    _remark(model, found)
    _write(outputs, model, found, options)
    return click.echo(showing.model_json(model) if as_json else showing.variance_table(model))


def _fit_batch(
    data: Paths, reading: Keywords, settings: Keywords, output: Path | None, scores: Path | None
) -> "gpupca.BatchedPCA":
    for path, suffix in (output, ".npz"), (scores, ".npy"):
        if path and path.suffix.lower() != suffix:
            raise ValueError(f"Cannot write {path} for a batch: end its name with {suffix}.")
    found = scan(data, **reading)
    check_outputs([output, scores], found.paths)
    del settings["threads"]
    pca = gpupca.BatchedPCA(svd_solver=settings.pop("solver"), **settings).fit(found)
    if output:
        pca.save(output)
        note(f"Wrote the models to {output}")
    if scores:
        pca.transform(found, out=scores)
        note(f"Wrote the scores to {scores}")
    return pca


def _plan(found: Scan, options: Options) -> str:
    matrix = found.matrix()
    if isinstance(matrix, Source):
        return describe(matrix, options)
    if not found.shape[0]:
        raise ValueError(f"{found.paths[0]} has no rows, so there is nothing to plan.")
    return describe_stream(found.shape, next(iter(matrix)).dtype, options)


def _remark(model: Model, found: Scan) -> None:
    """Point out dropped rows and a dominant feature, which the user may not have meant."""
    if model.missing == "drop" and (dropped := found.shape[0] - round(model.n_samples)):
        note(f"Left out {dropped:,} of {found.shape[0]:,} rows, with missing values. Their scores are NaN.")
    variances = (model.feature_std / (model.feature_std.max() or 1)) ** 2
    top = int(variances.argmax())
    if model.scale is None and model.n_features > 2 and variances[top] > _DOMINANT_RATIO * variances.sum():
        name = repr(model.feature_names[top]) if model.feature_names else f"Feature {top + 1}"
        note(
            f"{name} alone has {variances[top] / variances.sum():.1%} of the variance. If the features' units differ, "
            "say --scale. If it is no measurement, name it in --labels."
        )


@click.command(short_help="Fit a small built-in table.")
def demo() -> None:
    """Fit the built-in Hald table: four ingredients of 13 cements (Woods, Steinour and Starke, 1932).

    \b
    Example:
      gpupca demo
    """
    source = ArraySource(datasets.hald())
    source.feature_names = datasets.HALD_FEATURES
    model = fit_model(source, Options(0.95))
    click.echo("Hald cement: percent by weight of four ingredients, keeping 95% of the variance\n")
    click.echo(f"{showing.variance_table(model)}\n\n{showing.components_table(model)}")
    note("\nOn a file of your own: gpupca fit samples.csv --scale --scores scores.csv")
