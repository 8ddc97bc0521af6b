"""What a job costs a card beyond its arithmetic: the start-up before it, and the memory that it leaves behind."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

from gpupca.backends.base import Backend

Kind = Literal["fit", "transform", "batch-fit", "batch-transform"]  # Each needs kernels of its own.

_COMPILE_SECONDS = 20.0  # for a job's kernels, with an empty cache
_START_SECONDS = 3.0  # for CUDA and its libraries
_LOAD_SECONDS = 0.5  # for kernels that are in the cache
LAUNCH_SECONDS = 0.01  # for a job's many small operations

_CARDS: ContextVar[set[Any] | None] = ContextVar("cards", default=None)


@contextmanager
def job(keeps_pool: bool = False) -> Iterator[set[Any]]:
    """Yields the set of cards that are chosen inside it. The outermost job gives their idle memory back.

    `keeps_pool` is for CuPy's own arrays, whose owner will use the pool again.
    """
    outer, cards = _CARDS.get(), set[Any]()
    token = _CARDS.set(cards)
    try:
        yield cards
    finally:
        _CARDS.reset(token)
        if outer is not None:
            outer |= cards
        elif not keeps_pool:
            for card in cards:
                card.release_memory()


def note_chosen(card: Backend) -> None:
    if (cards := _CARDS.get()) is not None:
        cards.add(card)


def note_compiled(card: Any, kind: Kind) -> None:
    if kind not in card.has_run and (marker := _marker(kind)):
        with suppress(OSError):  # The cache may be read-only.
            marker.touch()
    card.has_run.add(kind)


def startup_seconds(kind: Kind) -> float:
    """What a card would add to a job of this kind now. It is told without loading CuPy."""
    opened = getattr(sys.modules.get("gpupca.backends.cuda.backend"), "OPENED", {}).values()
    if any(kind in card.has_run for card in opened):
        return LAUNCH_SECONDS
    marker = _marker(kind)
    if not (marker and os.access(marker, os.F_OK)):
        return _COMPILE_SECONDS
    return _LOAD_SECONDS if opened else _START_SECONDS


def _marker(kind: Kind) -> Path | None:
    """An empty file in CuPy's kernel cache, which says that the cache holds such a job's kernels."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY", "0") not in ("", "0"):
        return None
    cache = os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")
    return Path(os.path.expanduser(cache), f"gpupca-{kind}")  # noqa: PTH111 (It needs no home folder.)
