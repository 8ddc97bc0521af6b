"""Dask's workers: how tasks are sent to them, how one runs there, and how the client plans for them."""

import io
import pickle
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeAlias

import cloudpickle
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.optimization import cull

from gpupca._types import Array, DType
from gpupca.backends import devices
from gpupca.backends.cpu import CPU, Cpu
from gpupca.backends.cpu.threads import IN_THREAD
from gpupca.backends.protocol import Backend, Precision
from gpupca.sources.base import RowValues

Key: TypeAlias = Any  # a name, or a tuple of a name and numbers
Graph: TypeAlias = dict[Key, Any]

_BRANCHES = 4  # partial results that one merge holds at once
_ARRIVAL_RATE = 2e9  # bytes/s at which a lazy array's chunks are taken to arrive, on each pass
_TURNS: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by GPU


def add_tree(graph: Graph, name: str, keys: Sequence[Key], *task: Any) -> Key:
    """Reduce neighbours with `task` until one key is left. The tree is fixed, so that sums repeat to the bit."""
    while len(keys) > 1:
        level = {
            (name, len(keys), at): (*task, list(keys[at : at + _BRANCHES])) for at in range(0, len(keys), _BRANCHES)
        }
        graph.update(level)
        keys = list(level)
    return keys[0]


def run(graph: Graph, keys: Sequence[Key], receive: Callable[[Any, Any], object]) -> None:
    """Compute the keys together, and call `receive(key, value)` in this thread as each is ready."""
    get = get_scheduler() or dask.threaded.get
    graph, _ = cull(graph, list(keys))
    if hasattr(getattr(get, "__self__", None), "scheduler_info"):
        return _run_on_cluster(get(graph, list(keys), sync=False), receive)
    waiting = set(keys)

    def ready(key: Key, value: Any, *_: Any) -> None:
        if key in waiting:
            waiting.remove(key)
            receive(key, value)

    values = get(graph, list(keys), callbacks=[*Callback.active, (None, None, None, ready, None)])
    for key, value in zip(keys, values, strict=True):  # Not every scheduler calls back.
        ready(key, value)
    return None


def _run_on_cluster(futures: Sequence[Any], receive: Callable[[Any, Any], object]) -> None:
    from distributed import as_completed

    try:
        for future in as_completed(futures, loop=futures[0].client.loop):
            receive(future.key, future.result())
            future.release()
    finally:
        for future in futures:
            future.release()


def compute(graph: Graph, key: Key) -> Any:
    values: Graph = {}
    run(graph, [key], values.__setitem__)
    return values[key]


def pack(value: object, by_rows: bool) -> tuple[bytes, list[RowValues]]:
    """Pickle what all tasks share. With `by_rows`, per-row values are returned apart: a task needs only its own."""
    file = io.BytesIO()
    aside = []

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if not (by_rows and isinstance(part, RowValues)):
                return None
            aside.append(part)
            return len(aside) - 1

    Packer(file).dump(value)
    return file.getvalue(), aside


def unpack(packed: bytes, aside: Sequence[RowValues] = ()) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> RowValues:
            return aside[index]

    return Unpacker(io.BytesIO(packed)).load()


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
def task_backend(device: str, device_id: int | None) -> Iterator[Backend]:
    """This worker's own device. A worker's threads take turns on a GPU, as each plans for all its memory."""
    backend = devices.choose(device, device_id, True)
    with one_core(), nullcontext() if backend is CPU else _TURNS[backend.name], backend.active():
        yield backend


class Workers(Cpu):
    """The client's host, which solves the summaries, with the rates and limits of the workers that make them.

    It is built on one worker, which speaks for all, so the client needs no GPU.
    """

    def __init__(self, device: str, repays: bool, device_id: int | None, stored: DType) -> None:
        if devices.is_auto(device) and device_id is None and not (repays and _has_gpu_to_itself()):
            device = "cpu"
        spare = _thread_memory() // 2  # The rest is for chunks.
        with task_backend(device, device_id) as own:
            self.device = device
            self.name = f"dask ({own.name.partition(':')[0]})"
            self.block_bytes = own.block_bytes
            self.speeds = replace(own.speeds, transfer=_ARRIVAL_RATE, eigh=CPU.speeds.eigh)
            # Chunks that come from the host take longer to arrive than to multiply in full precision.
            self._precisions = tuple(each for each in own.precisions(stored) if device_id is not None or not each.bits)
            self._memory = min(own.free_memory(), spare)

    def n_threads(self) -> int:
        """A plan is for one task."""
        return 1

    def free_memory(self) -> int:
        return min(self._memory, CPU.free_memory() // 2)

    def precisions(self, dtype: DType) -> tuple[Precision, ...]:
        return self._precisions

    def matmul(self, a: Array, b: Array) -> Array:
        return CPU.matmul(a, b)


def _has_gpu_to_itself() -> bool:
    """Otherwise every worker process on this host would open the same GPU, and plan for all of its memory."""
    with suppress(KeyError, ValueError):  # This is no worker of a cluster.
        distributed = sys.modules["distributed"]
        host = distributed.get_worker().ip
        workers = distributed.get_client().scheduler_info(n_workers=-1)["workers"].values()
        return "dask_cuda" in sys.modules or sum(worker["host"] == host for worker in workers) == 1
    return True


def _thread_memory() -> int:
    """One thread's part of this worker's limit, or of the host under a local scheduler."""
    with suppress(KeyError, ValueError):  # This is no worker of a cluster.
        worker = sys.modules["distributed"].get_worker()
        return (worker.memory_manager.memory_limit or CPU.free_memory()) // worker.state.nthreads
    return CPU.free_memory() // CPU.n_threads()
