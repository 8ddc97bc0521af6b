"""Copies between host and card, in small tiles that several threads pass through a ring of pinned buffers."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import cupy
import cupyx
import numpy as np

from gpupca._types import Array, DType

THREADS = min(os.cpu_count() or 1, 8)  # one thread fills buffers several times slower than PCIe empties them
BUFFERS = 2 * THREADS
# Pinning is slow, so buffers stay small. Sizes are powers of two, to which CuPy would round them anyway.
SMALLEST_TILE, LARGEST_TILE = 2**16, 2**23


def device_dtype(dtype: DType) -> DType:
    """The nearest dtype that a card has: native byte order, and no long double."""
    if dtype.type is np.longdouble:
        return np.dtype(np.float64)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@dataclass
class Copy:
    """A copy under way. It keeps the card's array alive: the memory pool knows nothing of other streams."""

    array: Array
    tiles: list[Future[None]]


class Ring:
    """The threads, buffers and stream for copies in one direction, driven from the thread that computes."""

    def __init__(self) -> None:
        self._card = cupy.cuda.Device().id
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._threads = ThreadPoolExecutor(THREADS, "gpupca-copy")
        self._free: SimpleQueue[tuple[Array, Any]] = SimpleQueue()  # with the event that ends its last copy
        self._tile_bytes = 0
        self._copies: dict[int, Copy] = {}

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._stream.synchronize()
        self._copies.clear()

    def upload(self, host: Array, dtype: DType) -> Copy:
        """Start to copy a vector or matrix of any strides to a new array on the card, in C order."""
        return self._start(self._send, host, cupy.empty(host.shape, dtype=dtype))

    def download(self, array: Array, host: Array) -> Copy:
        return self._start(self._fetch, host, cupy.ascontiguousarray(array))

    def finish(self, copy: Copy) -> Array:
        """Wait for the threads, and order later work on the current stream after the copy."""
        for tile in copy.tiles:
            tile.result()
        cupy.cuda.get_current_stream().wait_event(self._stream.record())
        del self._copies[id(copy)]
        return copy.array

    def _start(self, move: Callable[[Array, Array, Array, Any], None], host: Array, array: Array) -> Copy:
        if not self._tile_bytes:
            share = max(array.nbytes // BUFFERS, SMALLEST_TILE)  # the ring is no larger than a block
            self._tile_bytes = min(1 << (share.bit_length() - 1), LARGEST_TILE)
            for _ in range(BUFFERS):
                buffer = cupyx.empty_pinned(self._tile_bytes, dtype=np.uint8)
                self._free.put((buffer, cupy.cuda.Event(block=True, disable_timing=True)))
        # Queued work may still be writing this array, or using its memory for an earlier one.
        self._stream.wait_event(cupy.cuda.get_current_stream().record())
        copy = Copy(array, [])
        self._copies[id(copy)] = copy
        flat, start = array.reshape(-1), 0
        for tile in _tiles(host, self._tile_bytes // array.itemsize):
            copy.tiles.append(self._threads.submit(self._move, move, tile, flat[start : start + tile.size]))
            start += tile.size
        return copy

    def _move(self, move: Callable[[Array, Array, Array, Any], None], tile: Array, part: Array) -> None:
        buffer, event = self._free.get()
        try:
            with cupy.cuda.Device(self._card):
                event.synchronize()
                move(tile, buffer[: part.nbytes].view(part.dtype), part, event)
        finally:
            self._free.put((buffer, event))

    def _send(self, tile: Array, pinned: Array, part: Array, event: Any) -> None:
        pinned.reshape(tile.shape)[...] = tile
        part.set(pinned, stream=self._stream)
        event.record(self._stream)

    def _fetch(self, tile: Array, pinned: Array, part: Array, event: Any) -> None:
        part.get(stream=self._stream, out=pinned, blocking=False)
        event.record(self._stream)
        event.synchronize()
        tile[...] = pinned.reshape(tile.shape)


def _tiles(host: Array, size: int) -> Iterator[Array]:
    """Views of at most `size` elements that cover the array in C order."""
    if not host.size:
        return
    step = size // (host.size // len(host))
    if step:
        yield from (host[start : start + step] for start in range(0, len(host), step))
    else:
        for row in host:
            yield from _tiles(row, size)
