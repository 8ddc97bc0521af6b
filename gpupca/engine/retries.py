"""What to do when an attempt fails: use finer arithmetic, less memory, or the CPU."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from gpupca import backends
from gpupca.backends import cuda, jobs
from gpupca.backends.base import T
from gpupca.engine.options import Options
from gpupca.errors import BudgetError, PrecisionError, TooManyComponents


def first_to_succeed(attempts: Iterable[Callable[[], T]], mend: str) -> T:
    # Only the failure's text is kept: its traceback would keep the attempt's arrays alive.
    failure = PrecisionError()
    for attempt in attempts:
        try:
            return attempt()
        except TooManyComponents as error:
            failure = TooManyComponents(str(error))
        except (PrecisionError, np.linalg.LinAlgError) as error:
            failure = PrecisionError(f"The accuracy promise cannot be kept: {error}. {mend}")
    raise failure


def shrinking(run: Callable[[Options], T], options: Options, peak: Callable[[Options], float]) -> T:
    """If the device runs out of memory, as when another program takes it, try again with half as much."""
    while True:
        try:
            return run(options)
        except BudgetError:
            raise
        except MemoryError:
            pass
        options = replace(options, memory=max(peak(options) // 2, 1))


def on_card_or_cpu(kind: jobs.Kind, run: Callable[[Options], T], options: Options) -> T:
    """Run a job. If "auto" chose a card that has too little memory for it, run it again on the CPU."""
    with jobs.job() as cards:
        try:
            result = run(options)
        except (MemoryError, PrecisionError) as error:
            if cards and isinstance(error, BudgetError) and not options.memory and not backends.is_auto(options.device):
                raise BudgetError(f"{error} If the card is busy, {cuda.BUSY}") from None
            if not (cards and backends.is_auto(options.device)):
                raise
        else:
            for card in cards:
                jobs.note_compiled(card, kind)
            return result
    result = run(replace(options, device="cpu"))
    backends.warn_of_fallback(f"It has too little free memory for this job: {cuda.BUSY}")
    return result
