"""Apply a model to a Dask array: each chunk is an ordinary transform, on the worker that holds it."""

import math
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from dask.base import compute
from dask.delayed import delayed

from gpupca._types import Array, DType, is_sparse
from gpupca.backends.cpu import CPU
from gpupca.errors import BadValue
from gpupca.options import Options
from gpupca.progress import progress_bar
from gpupca.sources import tensors
from gpupca.sources.base import ROWS, Blocking
from gpupca.sources.dask import chunk_bytes, in_bands
from gpupca.sources.dask_workers import one_core

Transform = Callable[[Any, Options], Array]


def mapped(transform: Transform, array: Any, options: Options, width: int, dtype: DType) -> Any:
    """A Dask array of `width` results for each row. Nothing is computed."""
    array = in_bands(array, ROWS, array.dtype.itemsize, most=chunk_bytes() / (max(width, 1) * dtype.itemsize))
    starts = list(accumulate(array.chunks[ROWS], initial=0))
    job = partial(_of_chunk, transform, replace(options, progress=False), starts, dtype)
    shared = delayed(job, name=f"gpupca_model-{uuid.uuid4().hex}", traverse=False)  # sent once to each worker
    meta = tensors.rewrap(np.empty((0, 0), dtype), array._meta.data if is_sparse(array._meta) else array._meta)
    return array.map_blocks(_call, shared, chunks=(array.chunks[ROWS], (width,)), meta=meta, token="gpupca_apply")


def _call(chunk: Any, job: Callable[[Any, int], Array], block_id: tuple[int, int]) -> Array:
    return job(chunk, block_id[ROWS])


def _of_chunk(
    transform: Transform, options: Options, starts: list[float], dtype: DType, chunk: Any, index: int
) -> Array:
    try:
        with one_core():
            return transform(chunk, options).astype(dtype, copy=False)
    except BadValue as bad:
        if math.isnan(starts[index]):
            raise ValueError(f"In chunk {index} of the Dask array, whose first row is not known: {bad}") from None
        raise BadValue(bad.value, int(starts[index]) + bad.row, bad.column) from None


def iter_transform(results: Any, options: Options) -> Iterator[Array]:
    """The chunks on the host, in order. As many are computed together as make a few chunks of Dask's usual size."""
    largest = max(math.prod(results.chunksize) * results.dtype.itemsize, 1)
    chunks = results.to_delayed().ravel().tolist()
    with progress_bar(options, "transform", results.nbytes) as progress:
        for wave in Blocking(ROWS, max(int((options.memory or 2 * chunk_bytes()) // largest), 1)).spans(len(chunks)):
            for piece in compute(*chunks[wave]):
                if progress:
                    progress.advance(piece.nbytes)
                yield CPU.to_host(piece)
