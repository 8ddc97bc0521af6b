"""Several GPUs in one process: a thread for each, and the fold's own merge."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from typing import Any

from gpupca._types import Array, DType, T
from gpupca.backends.cpu.threads import in_threads
from gpupca.backends.protocol import Backend, Blocks, Feed, Precision, Sink, Work


def moved(result: Any, move: Callable[[Array], Array]) -> Any:
    """A fold's partial result on another device: the same containers, with `move` applied to each array in them."""
    if isinstance(result, (tuple, list)):
        return type(result)(moved(part, move) for part in result)
    if hasattr(result, "dtype") and hasattr(result, "shape"):
        return move(result)
    if hasattr(result, "__dict__"):
        result = copy.copy(result)
        vars(result).update({name: moved(part, move) for name, part in vars(result).items()})
    return result


class MultiGpuBackend:
    """Passes are divided among the GPUs, and all else runs on the first. A plan is for one GPU's memory."""

    def __init__(self, gpus: Sequence[Backend]) -> None:
        self._gpus = gpus
        self._first = gpus[0]
        self.name = "cuda:" + ",".join(gpu.name.removeprefix("cuda:") for gpu in gpus)
        self.block_bytes = min(gpu.block_bytes for gpu in gpus)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._first, name)

    def free_memory(self) -> int:
        return min(gpu.free_memory() for gpu in self._gpus)

    def precisions(self, dtype: DType) -> tuple[Precision, ...]:
        """Those that every GPU has, each in its most cautious form: the shortest runs, then the largest error."""
        offers = [{precision.name: precision for precision in gpu.precisions(dtype)} for gpu in self._gpus]
        common = (name for name in offers[0] if all(name in offer for offer in offers))
        return tuple(max((offer[name] for offer in offers), key=lambda p: (-p.run, p.error)) for name in common)

    def fold(self, blocks: Blocks, work: Work[T], merge: Callable[[T, T], T]) -> T:
        results = self._divide(blocks, work, lambda gpu, part, work: moved(gpu.fold(part, work, merge), gpu.to_host))
        with self._first.active():
            return reduce(merge, (moved(result, self._first.asarray) for result in results))

    def map(self, blocks: Blocks, work: Work[Feed], out: Sink) -> None:
        self._divide(blocks, work, lambda gpu, part, work: gpu.map(part, work, out))

    def _divide(self, blocks: Blocks, work: Work[T], run: Callable[[Backend, Blocks, Work[T]], Any]) -> list[Any]:
        """Give each GPU a fixed run of the blocks, so that sums repeat to the bit. A failure stops them all."""
        n_blocks = len(blocks.spans)
        count = min(len(self._gpus), n_blocks)
        stop = threading.Event()

        def on_thread(turn: Iterator[slice]) -> Any:
            index = next(turn).start
            gpu = self._gpus[index]
            own = blocks.spans[index * n_blocks // count : (index + 1) * n_blocks // count]

            def until_stopped(backend: Backend, feed: Feed) -> T:
                return work(backend, takewhile(lambda block: block[0] == own[0] or not stop.is_set(), feed))

            try:
                with gpu.active():
                    return run(gpu, replace(blocks, spans=own), until_stopped)
            except BaseException:
                stop.set()
                raise

        with self._first.active():  # Wait for this thread's stream: the others may read what it is still computing.
            self._first.to_host(self._first.xp.zeros(1))
        return in_threads([slice(index, index + 1) for index in range(count)], count, on_thread)
