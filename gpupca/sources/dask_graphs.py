"""Dask's task graphs: build a tree of merges, send a function to workers, and run on the scheduler in use."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import cloudpickle
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.optimization import cull

from gpupca.sources.base import RowValues

Key: TypeAlias = Any  # a name, or a tuple of a name and numbers
Graph: TypeAlias = dict[Key, Any]

_BRANCHES = 4  # partial results that one merge holds at once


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
    get, graph = get_scheduler() or dask.threaded.get, cull(graph, list(keys))[0]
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


def pack(value: Any, by_rows: bool) -> tuple[bytes, list[RowValues]]:
    """What all tasks share, pickled; and, if each has its own rows, the per-row values that were left out of it."""
    file, aside = io.BytesIO(), []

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
