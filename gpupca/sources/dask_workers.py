"""Dask's workers, as the client plans for them and as a task runs on one."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from gpupca._types import Array, DType
from gpupca.backends import devices
from gpupca.backends.cpu import CPU, Cpu
from gpupca.backends.cpu.threads import IN_THREAD
from gpupca.backends.protocol import Backend, Precision

_RECOMPUTE = 2e9  # bytes/s at which a lazy array's chunks are taken to arrive, on each pass
_TURNS: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by card


@contextmanager
def one_core() -> Iterator[None]:
    """Dask gives a task one thread, and has other tasks for the other cores."""
    token = IN_THREAD.set(True)
    try:
        with CPU.active():
            yield
    finally:
        IN_THREAD.reset(token)


@contextmanager
def task_backend(device: str, card: int | None) -> Iterator[Backend]:
    """This worker's own device. A worker's threads take turns on a card, as each plans for all its memory."""
    backend = devices.choose(device, card, True)
    with one_core(), nullcontext() if backend is CPU else _TURNS[backend.name], backend.active():
        yield backend


class Workers(Cpu):
    """The client's host, which solves the summaries, with the rates and limits of the workers that make them.

    It is built on one worker, which speaks for all, so the client needs no card.
    """

    def __init__(self, device: str, repays: bool, card: int | None, stored: DType) -> None:
        if devices.is_auto(device) and card is None and not (repays and _has_card_to_itself()):
            device = "cpu"
        spare = _thread_memory() // 2  # The rest is for chunks.
        with task_backend(device, card) as own:
            self.device, self.name, self.block_bytes = device, f"dask ({own.name.partition(':')[0]})", own.block_bytes
            self.speeds = replace(own.speeds, transfer=_RECOMPUTE, eigh=CPU.speeds.eigh)
            # Chunks that come from the host take longer to arrive than to multiply in full precision.
            self._rungs = tuple(
                precision for precision in own.precisions(stored) if card is not None or not precision.bits
            )
            self._memory = min(own.free_memory(), spare)

    def n_threads(self) -> int:
        """A plan is for one task."""
        return 1

    def free_memory(self) -> int:
        return min(self._memory, CPU.free_memory() // 2)

    def precisions(self, dtype: DType) -> tuple[Precision, ...]:
        return self._rungs

    def matmul(self, a: Array, b: Array) -> Array:
        return CPU.matmul(a, b)


def _has_card_to_itself() -> bool:
    """Otherwise every worker process on this host would open the same card, and plan for all of its memory."""
    with suppress(KeyError, ValueError):  # This is no worker of a cluster.
        distributed = sys.modules["distributed"]
        host = distributed.get_worker().ip
        workers = distributed.get_client().scheduler_info(n_workers=-1)["workers"].values()
        return "dask_cuda" in sys.modules or sum(worker["host"] == host for worker in workers) == 1
    return True


def _thread_memory() -> int:
    """One thread's share of this worker's limit, or of the host under a local scheduler."""
    with suppress(KeyError, ValueError):  # This is no worker of a cluster.
        worker = sys.modules["distributed"].get_worker()
        return (worker.memory_manager.memory_limit or CPU.free_memory()) // worker.state.nthreads
    return CPU.free_memory() // CPU.n_threads()
