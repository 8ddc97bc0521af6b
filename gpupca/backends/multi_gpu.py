"""Several cards in one process: a thread for each, and the fold's own merge."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from typing import Any

from gpupca._types import DType, T
from gpupca.backends.cpu.threads import in_threads
from gpupca.backends.protocol import Backend, Blocks, Feed, Precision, Sink, Work
from gpupca.backends.results import moved


class MultiGpuBackend:
    """The first card, but for passes, which all share. A plan is for one card, since each has its own memory."""

    def __init__(self, cards: Sequence[Backend]) -> None:
        self._cards, self._first = cards, cards[0]
        self.name = "cuda:" + ",".join(card.name.removeprefix("cuda:") for card in cards)
        self.block_bytes = min(card.block_bytes for card in cards)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._first, name)

    def free_memory(self) -> int:
        return min(card.free_memory() for card in self._cards)

    def precisions(self, dtype: DType) -> tuple[Precision, ...]:
        """Those that every card has, each as the card with the shortest runs, and then the largest error, has it."""
        offers = [{precision.name: precision for precision in card.precisions(dtype)} for card in self._cards]
        common = (name for name in offers[0] if all(name in offer for offer in offers))
        return tuple(max((offer[name] for offer in offers), key=lambda r: (-r.run, r.error)) for name in common)

    def fold(self, blocks: Blocks, work: Work[T], merge: Callable[[T, T], T]) -> T:
        results = self._share(blocks, work, lambda card, part, work: moved(card.fold(part, work, merge), card.to_host))
        with self._first.active():
            return reduce(merge, (moved(result, self._first.asarray) for result in results))

    def map(self, blocks: Blocks, work: Work[Feed], out: Sink) -> None:
        self._share(blocks, work, lambda card, part, work: card.map(part, work, out))

    def _share(self, blocks: Blocks, work: Work[T], run: Callable[[Backend, Blocks, Work[T]], Any]) -> list[Any]:
        """Give each card a fixed run of the blocks, so that sums repeat to the bit. A failure stops them all."""
        spans, count, stop = blocks.spans, min(len(self._cards), len(blocks.spans)), threading.Event()

        def lane(turn: Iterator[slice]) -> Any:
            index = next(turn).start
            card, share = self._cards[index], spans[index * len(spans) // count : (index + 1) * len(spans) // count]

            def until_stopped(backend: Backend, feed: Feed) -> T:
                return work(backend, takewhile(lambda block: block[0] == share[0] or not stop.is_set(), feed))

            try:
                with card.active():
                    return run(card, replace(blocks, spans=share), until_stopped)
            except BaseException:
                stop.set()
                raise

        with self._first.active():  # Wait for this thread's stream: the others may read what it is still computing.
            self._first.to_host(self._first.xp.zeros(1))
        return in_threads([slice(index, index + 1) for index in range(count)], count, lane)
