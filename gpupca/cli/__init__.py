"""The command line. Results go to standard output; progress, notes and errors to standard error."""

import errno
import re
import signal
import sys
import threading
from typing import Any

import click

from gpupca import __version__
from gpupca.cli.applying import inverse, monitor, transform
from gpupca.cli.exporting import export
from gpupca.cli.fitting import demo, fit
from gpupca.cli.showing import devices, info
from gpupca.errors import DeviceError, PrecisionError

_MISTAKES = (ValueError, OSError, MemoryError, ModuleNotFoundError, DeviceError, PrecisionError)
# The engine's messages name Python's keywords.
_FLAGS = {
    "n_components=": "-k ",
    "memory must": "--memory must",
    "device must": "--device must",
    'svd_solver="auto"': "--solver auto",
    "tol must": "--tol must",
    "a larger tol": "a larger --tol",
    "or transpose the input": "or say --transpose",
}


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            # Unwind when a job scheduler ends the run, so that no draft or spool is left behind.
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            context.call_on_close(lambda: signal.signal(signal.SIGTERM, before))
        arguments = list(context.args)
        try:
            return super().invoke(context)
        except _MISTAKES as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # Click ends quietly when the reader of a pipe has gone.
            raise click.ClickException(_in_words(error, arguments)) from error


def _in_words(error: BaseException, arguments: list[str]) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else error.strerror
    message = str(error) or f"{type(error).__name__}."
    # The user's own words stay: arguments, quoted names, and the paths that a folder or pattern stands for.
    typed = [re.escape(argument) for argument in arguments if any(keyword in argument for keyword in _FLAGS)]
    theirs = [*typed, r"(?<!\S)'[^']*'", r"\S*[/\\]\S*", r"\S+\.[a-zA-Z]\S*"]
    pattern = "|".join([*theirs, *(rf"(?<!\S){re.escape(keyword)}" for keyword in _FLAGS)])
    return re.sub(pattern, lambda found: _FLAGS.get(found[0], found[0]), message)


@click.group(
    cls=Commands,
    commands=[demo, fit, transform, inverse, monitor, export, info, devices],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="gpupca")
def main() -> None:
    """Principal component analysis of data of any size and shape.

    \b
    Examples:
      gpupca demo
      gpupca fit samples.csv --scale -o model.npz --scores scores.csv
      gpupca transform model.npz new.csv -o new_scores.csv
      gpupca fit --help
    """
