"""The flags that several commands share. Each group reaches a command as one dictionary of keywords."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from threadpoolctl import threadpool_limits

from gpupca.errors import Hint, Message

Command = Callable[..., Any]
Keywords = dict[str, Any]
Paths = tuple[str, ...]  # files, folders or patterns
_MAX_SKIPPED = 10**6  # lines in one range
FILE = click.Path(dir_okay=False, path_type=Path)

data = click.argument("data", nargs=-1, required=True)
model = click.argument("model_file", metavar="MODEL", type=FILE)
output = click.option("-o", "--output", type=FILE, required=True, help="A .csv, .tsv, .csv.gz, .parquet or .npy file.")
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster; 'local' starts one here.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the text.")


def with_flags(text: str) -> str:
    """A message with each hint as a flag. Its other words, such as the names of files, stay as they are."""
    parts = text.parts if isinstance(text, Message) else [text]
    return "".join(_flag(part) if isinstance(part, Hint) else part for part in parts)


def _flag(hint: Hint) -> str:
    name = hint.keyword.replace("_", "-")
    flag = {"n_components": "-k", "svd_solver": "--solver"}.get(hint.keyword, f"--{name}")
    if hint.value is None or hint.value is True:
        return flag
    if hint.value is False:
        return f"--no-{name}"
    values = hint.value if isinstance(hint.value, list) else [hint.value]
    return f"{flag} {','.join(map(str, values))}"


def group(name: str, options: dict[str, Keywords]) -> Callable[[Command], Command]:
    """Click's options by flag, as in "-o --output" or "--center/--no-center". The command gets them as `name`."""
    keywords = [flag.split()[-1].partition("/")[0].removeprefix("--").replace("-", "_") for flag in options]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**given: Any) -> Any:
            chosen = {keyword: given.pop(keyword) for keyword in keywords}
            return command(**given, **{name: chosen})

        decorated: Command = gathered
        for flag, settings in reversed(options.items()):
            decorated = click.option(*flag.split(), **settings)(decorated)
        return decorated

    return decorate


def _columns(help: str) -> Keywords:
    return {"multiple": True, "metavar": "LIST", "callback": lambda _, __, given: given or None, "help": help}


def _lines(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> set[int]:
    lines: set[int] = set()
    for part in (part for text in given for part in text.split(",")):
        ends = part.split("-")
        if len(ends) > 2 or not all(end.strip().isdecimal() and int(end) for end in ends):
            raise click.BadParameter(f"give line numbers from 1, such as 2 or 1-3,52, not {part!r}.")
        if not 0 <= int(ends[-1]) - int(ends[0]) < _MAX_SKIPPED:
            raise click.BadParameter(f"{part} must run upwards, over fewer than a million lines.")
        lines.update(range(int(ends[0]), int(ends[-1]) + 1))
    return lines


def _threads(context: click.Context, _: click.Parameter, count: int | None) -> int | None:
    if count is not None:
        context.with_resource(threadpool_limits(count))
    return count


reading = group(
    "reading",
    {
        "--key": {"metavar": "NAME", "help": "The variable, dataset or list column, where a file holds several."},
        "--columns": _columns("Use only these columns: names, patterns (gene_*), numbers from 1, ranges (2-5, a:f)."),
        "--drop": _columns("Leave out these columns."),
        "--labels": _columns("Carry these columns along as labels, though they hold numbers."),
        "--transpose": {"is_flag": True, "help": "The file's rows are the features."},
        "--header/--no-header": {"default": None, "help": "Whether text starts with column names. [default: judged]"},
        "--delimiter": {"metavar": "CHAR", "help": "One character, 'tab' or 'space'. [default: judged]"},
        "--decimal": {"metavar": "[.|,]", "help": "The decimal mark. [default: judged]"},
        "--encoding": {"metavar": "NAME", "help": "Such as cp1252 or utf-16. [default: UTF-8]"},
        "--skip": {"multiple": True, "metavar": "LINES", "callback": _lines, "help": "Leave out lines, as in 1-3,52."},
        "--keep-totals": {"is_flag": True, "help": "Read as a sample a row that looks like totals."},
    },
)

running = group(
    "running",
    {
        "--device": {"default": "auto", "metavar": "NAME", "help": "auto, cpu, cuda, cuda:1, cuda:0,2 or cuda:all."},
        "--memory": {"metavar": "SIZE", "help": "Working memory, such as 2GB. [default: part of what is free]"},
        "--threads": {"type": click.IntRange(1), "metavar": "N", "callback": _threads, "help": "For the arithmetic."},
        "--progress/--no-progress": {
            "default": None,
            "callback": lambda _, __, wanted: sys.stderr.isatty() if wanted is None else wanted,
            "help": "Show a progress bar. [default: on a terminal]",
        },
    },
)
