"""The command line. Results go to standard output; progress, notes and errors to standard error."""

import errno
import signal
import sys
import threading
import warnings
from typing import Any

import click

from gpupca import __version__
from gpupca.cli.applying import inverse, monitor, transform
from gpupca.cli.fitting import demo, fit
from gpupca.cli.flags import with_flags
from gpupca.cli.showing import devices, export, info
from gpupca.cli.steps import note
from gpupca.errors import DeviceError, Message, PrecisionError

_MISTAKES = (ValueError, OSError, MemoryError, ModuleNotFoundError, DeviceError, PrecisionError)


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            # Unwind when a job scheduler ends the run, so that no draft or spool is left behind.
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            context.call_on_close(lambda: signal.signal(signal.SIGTERM, before))
        context.with_resource(warnings.catch_warnings())  # which restores `showwarning`
        warnings.showwarning = lambda message, *_, **__: note(Message("Warning: ", str(message)))
        try:
            return super().invoke(context)
        except _MISTAKES as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # Click ends quietly when the reader of a pipe has gone.
            raise click.ClickException(_in_words(error)) from error


def _in_words(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else error.strerror
    return with_flags(str(error)) or f"{type(error).__name__}."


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
