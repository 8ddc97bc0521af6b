"""Keeps the card fed: while it works on one block, the next is copied, and the two after that are read."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import cupy
import numpy as np
import scipy.sparse

from gpupca._types import Array
from gpupca.backends.cuda import sparse
from gpupca.backends.cuda.transfer import Ring, device_dtype
from gpupca.backends.protocol import Blocks, Feed, Sink

READ_AHEAD = 2

TransformJob = Generator[tuple[slice, Array], None, None]


def resident(array: Array) -> bool:
    """Whether it is on a card."""
    return isinstance(array, cupy.ndarray) or sparse.on_card(array)


def place(array: Array) -> Array:
    """The array, dense or sparse, on the current card."""
    if resident(array):
        home = (array.data if sparse.on_card(array) else array).device
        if home.id == cupy.cuda.Device().id:
            return array
        with home:  # CuPy's copy between cards refuses strided arrays, and does not order the cards' streams
            array = array.get()
    if scipy.sparse.issparse(array):
        array = sparse.tidy(array)
        arrays = [cupy.asarray(part, dtype=dtype) for part, dtype in sparse.parts(array)]
        return sparse.assemble(arrays, array.format, array.shape)
    array = np.asarray(array)
    return cupy.asarray(array.astype(device_dtype(array.dtype), copy=False))


def feed(blocks: Blocks) -> TransformJob:
    """The blocks in order, on the current card. Closing it stops its threads."""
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
    """Store the pieces. Each comes to the host while the card computes the next."""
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
    card, stream = cupy.cuda.Device().id, cupy.cuda.get_current_stream()

    def read(span: slice) -> Array:
        with cupy.cuda.Device(card), stream:  # a later shard may be on the card
            block = blocks.read(span)
            return block if resident(block) else _tidy(block)

    threads = ThreadPoolExecutor(READ_AHEAD, "gpupca-read")
    try:
        ahead = deque(threads.submit(read, span) for span in blocks.spans[1 : 1 + READ_AHEAD])
        yield _tidy(first.pop())
        for span in blocks.spans[1 + READ_AHEAD :]:
            ahead.append(threads.submit(read, span))
            yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def _tidy(block: Array) -> Array:
    return sparse.tidy(block) if hasattr(block, "nnz") else block


def _upload(ring: Ring, block: Array) -> Callable[[], Array]:
    """Start to copy a block. The function returned gives it on the card."""
    if resident(block):
        return lambda: _tidy(place(block))
    if scipy.sparse.issparse(block):
        copies = [ring.upload(part, dtype) for part, dtype in sparse.parts(block)]
        return lambda: sparse.assemble([ring.finish(copy) for copy in copies], block.format, block.shape)
    block = np.asarray(block)
    # Column-major data travels as it lies, since a transposing copy is slow on the host.
    turned = abs(block.strides[0]) < abs(block.strides[1])
    copy = ring.upload(block.T if turned else block, device_dtype(block.dtype))
    return lambda: ring.finish(copy).T if turned else ring.finish(copy)


def _download(ring: Ring, span: slice, piece: Array, out: Sink) -> Callable[[], None]:
    """Start to copy a piece. The function returned sees it stored."""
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
