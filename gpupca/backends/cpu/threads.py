"""Work on threads, with BLAS kept from oversubscribing the cores."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cached_property
from itertools import takewhile
from typing import Any

from threadpoolctl import ThreadpoolController

from gpupca._types import T

_SHORT_CALL, _LONG_CALL = 1e6, 5e9  # flops


class BlasThreads:
    """BLAS's thread counts are process-wide: the lowest that any thread asks for holds, and the last to leave restores.

    After a threaded call, BLAS's workers spin for longer than most of our steps take, and hold the cores that the next
    step's threads need. So a fit keeps BLAS to one thread, and lets it loose only on long factorisations.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked: dict[int, int] = {}  # by thread
        self._before: dict[str, int] = {}  # by library
        self._scans: dict[bool, list[Any]] = {}

    def _libraries(self) -> list[Any]:
        has_scipy = "scipy.linalg" in sys.modules  # It brings its own BLAS.
        if has_scipy not in self._scans:
            self._scans[has_scipy] = ThreadpoolController().select(user_api="blas").lib_controllers
        return self._scans[has_scipy]

    @cached_property
    def has_small_kernels(self) -> bool:
        """Whether small products skip the packing of their operands, as OpenBLAS's do with AVX-512."""
        kernels = {getattr(blas, "architecture", None) for blas in self._libraries() if "numpy" in blas.filepath}
        return bool(kernels & {"SkylakeX", "Cooperlake", "SapphireRapids"})

    def cores(self) -> int:
        """BLAS's own count, which follows OMP_NUM_THREADS, joblib and threadpoolctl."""
        with self._lock:
            counts = self._before.values() or [blas.get_num_threads() for blas in self._libraries()]
            return max(counts, default=0) or os.cpu_count() or 1

    @contextmanager
    def limit(self, count: int) -> Iterator[None]:
        thread = threading.get_ident()
        outer = self._asked.get(thread)
        try:
            self._ask(thread, count)
            yield
        finally:
            self._ask(thread, outer)

    def _ask(self, thread: int, count: int | None) -> None:
        with self._lock:
            self._asked.pop(thread, None)
            if count:
                self._asked[thread] = count
            for blas in self._libraries():
                now = blas.get_num_threads()
                wanted = min([self._before.setdefault(blas.filepath, now), *self._asked.values()])
                if wanted != now:
                    _set_from_any_thread(blas, wanted)
            if not self._asked:
                self._before.clear()

    def after_fork(self) -> None:
        """The threads that held the limit do not exist in the child."""
        self._lock = threading.Lock()
        self._asked = {}
        if self._before:
            self._ask(0, None)


def _set_from_any_thread(blas: Any, count: int) -> None:
    """Recent threadpoolctl obeys only the first thread that set OpenBLAS's count. Ours take turns under a lock."""
    release = getattr(blas, "clear_controlling_thread", lambda force: None)
    release(force=True)
    blas.set_num_threads(count)
    release(force=True)


BLAS = BlasThreads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BLAS.after_fork)


IN_THREAD = ContextVar("in_thread", default=False)  # whether this thread already shares the cores with others


def threads_for(flops: float) -> AbstractContextManager[None]:
    """Let BLAS use every core, if the call is long enough to repay the spinning that follows."""
    if flops < _SHORT_CALL or IN_THREAD.get():
        return nullcontext()
    return BLAS.limit(sys.maxsize if flops > _LONG_CALL else 1)


def in_threads(
    items: Sequence[Any], n_threads: int, work: Callable[[Iterator[Any]], T], load: Callable[[Any], Any] | None = None
) -> list[T]:
    """Run `work` on each of `n_threads` consecutive runs of the items, each passed through `load` as it is drawn.

    The runs are fixed, so that sums repeat to the bit. A failure or Ctrl-C stops every thread at its next item.
    """
    n_threads = min(n_threads, len(items))
    stop = threading.Event()

    def thread(index: int) -> T:
        own = items[index * len(items) // n_threads : (index + 1) * len(items) // n_threads]
        drawn = takewhile(lambda item: item is own[0] or not stop.is_set(), own)
        IN_THREAD.set(n_threads > 1 or IN_THREAD.get())
        try:
            return work(map(load, drawn) if load else drawn)
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(max(n_threads - 1, 1), thread_name_prefix="gpupca") as pool:
        try:
            others = [pool.submit(copy_context().run, thread, index) for index in range(1, n_threads)]
            return [copy_context().run(thread, 0), *(other.result() for other in others)]
        finally:
            stop.set()
