"""Copies between host and GPU: while it works on one block, the next is copied, and the two after that are read.

A copy goes in small tiles, which several threads pass through a ring of pinned buffers.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue
from typing import Any

import cupy
import cupyx
import numpy as np
import scipy.sparse

from gpupca._types import Array, DType, HostArray
from gpupca.backends.cuda import sparse
from gpupca.backends.protocol import Blocks, Feed, Sink

READ_AHEAD = 2
THREADS = min(os.cpu_count() or 1, 8)  # one thread fills buffers several times slower than PCIe empties them
BUFFERS = 2 * THREADS
# Pinning is slow, so buffers stay small. Sizes are powers of two, to which CuPy would round them anyway.
SMALLEST_TILE = 2**16
LARGEST_TILE = 2**23

_Move = Callable[[HostArray, HostArray, Array, Any], None]


def resident(array: Array) -> bool:
    """Whether it is on a GPU."""
    return isinstance(array, cupy.ndarray) or sparse.on_gpu(array)


def place(array: Array) -> Array:
    """The array, dense or sparse, on the current GPU."""
    if resident(array):
        owner = (array.data if sparse.on_gpu(array) else array).device
        if owner.id == cupy.cuda.Device().id:
            return array
        with owner:  # CuPy's copy between GPUs refuses strided arrays, and does not order the GPUs' streams
            array = array.get()
    if scipy.sparse.issparse(array):
        array = sparse.tidy(array)
        arrays = [cupy.asarray(part, dtype=_device_dtype(dtype)) for part, dtype in sparse.parts(array)]
        return sparse.assemble(arrays, array.format, array.shape)
    array = np.asarray(array)
    return cupy.asarray(array.astype(_device_dtype(array.dtype), copy=False))


def feed(blocks: Blocks) -> Generator[tuple[slice, Array], None, None]:
    """The blocks in order, on the current GPU. Closing it stops its threads."""
    if not blocks.spans:
        return
    first = deque([blocks.read(blocks.spans[0])])  # popped, so that this frame does not hold it all pass
    if resident(first[0]):
        for span in blocks.spans:
            yield span, _tidy(place(first.pop() if first else blocks.read(span)))
        return
    with closing(_read_ahead(blocks, first)) as reads, closing(Ring()) as ring:
        arrive = _upload(ring, next(reads))
        for following, span in enumerate(blocks.spans, 1):
            block = arrive()
            if following < len(blocks.spans):
                arrive = _upload(ring, next(reads))
            yield span, block


def drain(pieces: Feed, out: Sink) -> None:
    """Store the pieces. Each comes to the host while the GPU computes the next."""
    if isinstance(out, cupy.ndarray) and out.device.id == cupy.cuda.Device().id:
        for span, piece in pieces:
            out[span] = piece
        cupy.cuda.get_current_stream().synchronize()  # Its owner, such as PyTorch, may read it on another stream.
        return
    with closing(Ring()) as ring:
        store = None
        for span, piece in pieces:
            if store:
                store()
            store = _download(ring, span, piece, out)
        if store:
            store()


def _read_ahead(blocks: Blocks, first: deque[Array]) -> Generator[Array, None, None]:
    device_id = cupy.cuda.Device().id
    stream = cupy.cuda.get_current_stream()

    def read(span: slice) -> Array:
        with cupy.cuda.Device(device_id), stream:  # a later shard may be on the GPU
            block = blocks.read(span)
            return block if resident(block) else _tidy(block)

    threads = ThreadPoolExecutor(READ_AHEAD, "gpupca-read")
    try:
        reads = (threads.submit(read, span) for span in blocks.spans[1:])
        ahead = deque(islice(reads, READ_AHEAD))
        yield _tidy(first.pop())
        while ahead:
            ahead.extend(islice(reads, 1))
            yield ahead.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def _tidy(block: Array) -> Array:
    return sparse.tidy(block) if hasattr(block, "nnz") else block


def _upload(ring: "Ring", block: Array) -> Callable[[], Array]:
    """Start to copy a block. The returned function gives it on the GPU."""
    if resident(block):
        return lambda: _tidy(place(block))
    if scipy.sparse.issparse(block):
        copies = [ring.upload(part, dtype) for part, dtype in sparse.parts(block)]
        return lambda: sparse.assemble([ring.finish(copy) for copy in copies], block.format, block.shape)
    block = np.asarray(block)
    # Column-major data travels as it lies, since a transposing copy is slow on the host.
    transposed = abs(block.strides[0]) < abs(block.strides[1])
    copy = ring.upload(block.T if transposed else block, block.dtype)
    return lambda: ring.finish(copy).T if transposed else ring.finish(copy)


def _download(ring: "Ring", span: slice, piece: Array, out: Sink) -> Callable[[], None]:
    """Start to copy a piece. The returned function sees it stored."""
    direct = isinstance(out, np.ndarray) and out[span].shape == piece.shape
    host = np.asarray(out)[span] if direct else np.empty(piece.shape, piece.dtype)
    copy = ring.download(piece, host)

    def store() -> None:
        ring.finish(copy)
        if isinstance(out, cupy.ndarray):
            with out.device:
                out[span] = cupy.asarray(host)
                cupy.cuda.get_current_stream().synchronize()
        elif not direct:
            out[span] = host

    return store


def _device_dtype(dtype: DType) -> DType:
    """The nearest dtype that a GPU has: native byte order, and no long double."""
    if dtype.type is np.longdouble:
        return np.dtype(np.float64)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@dataclass
class Copy:
    """A copy under way. It keeps the GPU's array alive: the memory pool knows nothing of other streams."""

    array: Array
    tiles: list[Future[None]]


class Ring:
    """The threads, buffers and stream for copies in one direction, driven from the thread that computes."""

    def __init__(self) -> None:
        self._device_id = cupy.cuda.Device().id
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._threads = ThreadPoolExecutor(THREADS, "gpupca-copy")
        self._free: SimpleQueue[tuple[HostArray, Any]] = SimpleQueue()  # with the event that ends its last copy
        self._tile_bytes = 0
        self._copies: dict[int, Copy] = {}

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._stream.synchronize()
        self._copies.clear()

    def upload(self, host: HostArray, dtype: DType) -> Copy:
        """Start to copy a vector or matrix of any strides to a new array on the GPU, in C order."""
        return self._start(self._send, host, cupy.empty(host.shape, dtype=_device_dtype(dtype)))

    def download(self, array: Array, host: HostArray) -> Copy:
        return self._start(self._fetch, host, cupy.ascontiguousarray(array))

    def finish(self, copy: Copy) -> Array:
        """Wait for the threads, and order later work on the current stream after the copy."""
        for tile in copy.tiles:
            tile.result()
        cupy.cuda.get_current_stream().wait_event(self._stream.record())
        del self._copies[id(copy)]
        return copy.array

    def _start(self, move: _Move, host: HostArray, array: Array) -> Copy:
        if not self._tile_bytes:
            per_buffer = max(array.nbytes // BUFFERS, SMALLEST_TILE)  # the ring is no larger than a block
            self._tile_bytes = min(1 << (per_buffer.bit_length() - 1), LARGEST_TILE)
            for _ in range(BUFFERS):
                buffer = cupyx.empty_pinned(self._tile_bytes, dtype=np.uint8)
                self._free.put((buffer, cupy.cuda.Event(block=True, disable_timing=True)))
        # Queued work may still be writing this array, or using its memory for an earlier one.
        self._stream.wait_event(cupy.cuda.get_current_stream().record())
        copy = Copy(array, [])
        self._copies[id(copy)] = copy
        flat = array.reshape(-1)
        start = 0
        for tile in _tiles(host, self._tile_bytes // array.itemsize):
            copy.tiles.append(self._threads.submit(self._move, move, tile, flat[start : start + tile.size]))
            start += tile.size
        return copy

    def _move(self, move: _Move, tile: HostArray, part: Array) -> None:
        buffer, event = self._free.get()
        try:
            with cupy.cuda.Device(self._device_id):
                event.synchronize()
                move(tile, buffer[: part.nbytes].view(part.dtype), part, event)
        finally:
            self._free.put((buffer, event))

    def _send(self, tile: HostArray, pinned: HostArray, part: Array, event: Any) -> None:
        pinned.reshape(tile.shape)[...] = tile
        part.set(pinned, stream=self._stream)
        event.record(self._stream)

    def _fetch(self, tile: HostArray, pinned: HostArray, part: Array, event: Any) -> None:
        part.get(stream=self._stream, out=pinned, blocking=False)
        event.record(self._stream)
        event.synchronize()
        tile[...] = pinned.reshape(tile.shape)


def _tiles(host: HostArray, size: int) -> Iterator[Array]:
    """Views of at most `size` elements that cover the array in C order."""
    if not host.size:
        return
    step = size // (host.size // len(host))
    if step:
        yield from (host[start : start + step] for start in range(0, len(host), step))
    else:
        for row in host:
            yield from _tiles(row, size)
