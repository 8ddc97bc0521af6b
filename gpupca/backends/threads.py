"""Lanes of work on threads, with BLAS kept from oversubscribing the cores."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import takewhile
from typing import Any

from threadpoolctl import ThreadpoolController

from gpupca.backends.base import T


class BlasThreads:
    """BLAS's thread count is process-wide, so the first fit to come lowers it and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limiter: Any = None
        self._before = 1

    @cached_property
    def _blas(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def cores(self) -> int:
        """BLAS's own count, which follows OMP_NUM_THREADS, joblib and threadpoolctl."""
        with self._lock:
            return self._before if self._users else self._current()

    def _current(self) -> int:
        return min((blas.num_threads for blas in self._blas.lib_controllers), default=os.cpu_count() or 1)

    @contextmanager
    def shared_by(self, lanes: int) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = self._current()
                self._limiter = self._blas.limit(limits=max(self._before // lanes, 1))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limiter.restore_original_limits()

    def after_fork(self) -> None:
        """The threads that held the limit do not exist in the child."""
        if self._users:
            self._limiter.restore_original_limits()
        self._lock, self._users = threading.Lock(), 0


BLAS = BlasThreads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BLAS.after_fork)


def in_lanes(spans: Sequence[slice], lanes: int, run: Callable[[Iterator[slice]], T]) -> list[T]:
    """Run each of `lanes` consecutive shares of the spans on its own thread.

    The shares are fixed, so that sums repeat to the bit. A failure or Ctrl-C stops every lane at its next span.
    """
    lanes = min(lanes, len(spans))
    stop = threading.Event()

    def lane(index: int) -> T:
        share = spans[index * len(spans) // lanes : (index + 1) * len(spans) // lanes]
        try:
            return run(takewhile(lambda span: span is share[0] or not stop.is_set(), share))
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(max(lanes - 1, 1), thread_name_prefix="gpupca") as pool:
        try:
            others = [pool.submit(lane, index) for index in range(1, lanes)]
            return [lane(0), *(other.result() for other in others)]
        finally:
            stop.set()
