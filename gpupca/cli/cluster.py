"""Files that a Dask cluster's workers read and write themselves. Every worker must see them at the client's paths."""

import logging
import math
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import dask.array as da
import numpy as np
from dask.base import compute
from dask.delayed import delayed
from distributed import Client, KilledWorker, LocalCluster

from gpupca._types import F32, Array, DType, is_integer, is_long
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.cli.flags import Keywords
from gpupca.files import atomic
from gpupca.inputs.opening import open_source
from gpupca.io import Scan, scan
from gpupca.io.matrices import Matrix
from gpupca.model import Model
from gpupca.options import Options, format_bytes
from gpupca.sources.base import COLUMNS, ROWS, Blocking, Source
from gpupca.sources.csr import dense
from gpupca.sources.dask import DaskSource, chunk_bytes
from gpupca.sources.integers import rounding_refusal
from gpupca.sources.shards import check_conversion, stack
from gpupca.transform.run import transform

_MAX_TASK_BYTES = 2**31  # bytes in a file that one task must read from end to end


def local_cluster(workers: int, threads: int, **settings: Any) -> LocalCluster:
    """Worker processes that listen on loopback alone, on free ports, with no dashboard."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=threads,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.CRITICAL,  # Errors reach the client, which says what they mean.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # It serves a health page even with no dashboard.
        **settings,
    )


@contextmanager
def connected(address: str, options: Options) -> Iterator[None]:
    """Make the scheduler at `address` the one in use. "local" starts one, with a worker for each core."""
    with ExitStack() as opened:
        cluster: Any = address
        if address == "local":
            on_cpu = devices.choose(options.device, None, True) is CPU
            shape = (CPU.n_threads(), 1) if on_cpu else (1, CPU.n_threads())  # Every process would claim the same GPU.
            # With keys of its own, or any user of the machine could have the workers run code.
            cluster = opened.enter_context(local_cluster(*shape, security=True))
        try:
            opened.enter_context(Client(cluster))
        except (OSError, ValueError) as error:
            raise OSError(
                f"Cannot reach a Dask scheduler at {address} ({error}). Give the address that `dask scheduler` "
                "prints, such as tcp://127.0.0.1:8786, or say --scheduler local."
            ) from error
        try:
            yield
        except KilledWorker as error:
            raise MemoryError(
                "Workers kept dying on one chunk, most likely for lack of memory. Give them more, or use smaller files."
            ) from error


class _File(NamedTuple):
    """What a worker found in one file."""

    shape: tuple[int, int]
    dtype: DType
    sparse: bool
    bytes: int
    chunk_shape: tuple[int, int]

    def spans(self, axis: int) -> list[slice]:
        step = self.chunk_shape[axis]
        size = max(chunk_bytes() // 2 * self.shape[axis] // max(self.bytes, 1), step)
        return Blocking(axis, size - size % step).spans(self.shape[axis])


class RemoteScan(Scan):
    """The same files, with the keywords that they were scanned with, as a matrix that the workers read."""

    is_remote = True

    def __init__(self, found: Scan, reading: Keywords) -> None:
        super().__init__(found.parts)
        self._reading = reading

    def matrix(self, features: Sequence[str] | None = None) -> DaskSource:
        if features is None:
            self._check_alike()
        names = self.feature_names if features is None else list(features)
        openers = [partial(_open, path.absolute(), self._reading, names) for path in self.paths]
        files = compute(*(delayed(partial(_describe, opener))() for opener in openers))
        filled = [(opener, file) for opener, file in zip(openers, files, strict=True) if file.shape[ROWS]]
        if not filled:
            raise ValueError(f"{self.paths[0]} has no rows.")
        source = DaskSource(_array(filled), open_source)
        source.feature_names = names
        return source


def write_on_workers(path: Path, model: Model, found: Scan, options: Options) -> int:
    """Each worker writes its own rows of a .npy, which appears only when it is whole. Returns how many rows."""
    scores = transform(model, cast(RemoteScan, found).matrix(model.feature_names).array, options)
    with atomic(path) as draft:
        offset = np.lib.format.open_memmap(draft, "w+", scores.dtype, scores.shape).offset
        da.store(scores, cast(Any, _RowWriter(draft, offset)), lock=False)
    return len(scores)


def _array(files: Sequence[tuple[Callable[[], Matrix], _File]]) -> da.Array:
    """In bands of columns where the matrix is wide and every file can be read so, and otherwise of rows."""
    n = sum(file.shape[ROWS] for _, file in files)
    d = files[0][1].shape[COLUMNS]
    dtype = np.result_type(*{file.dtype for _, file in files})
    sparse = all(file.sparse for _, file in files)
    wide = d > n and all(file.chunk_shape[COLUMNS] < d for _, file in files)
    bands = [file.spans(COLUMNS) for _, file in files] if wide else [[slice(0, d)]]
    columns = min(bands, key=lambda spans: spans[0].stop)
    token = uuid.uuid4().hex
    heights: list[int] = []
    graph: dict[Any, Any] = {}
    for index, (opener, file) in enumerate(files):
        graph[f"gpupca_open-{token}", index] = (opener,)
        for rows in [slice(0, file.shape[ROWS])] if wide else file.spans(ROWS):
            for at, span in enumerate(columns):
                read = partial(_read, rows, span, dtype, sparse)
                graph[f"gpupca_read-{token}", len(heights), at] = (read, (f"gpupca_open-{token}", index))
            heights.append(rows.stop - rows.start)
    chunks = (tuple(heights), tuple(span.stop - span.start for span in columns))
    return da.Array(graph, f"gpupca_read-{token}", chunks, meta=np.empty((0, 0), dtype))


def _scan(path: Path, reading: Keywords) -> Scan:
    if not path.exists():
        raise OSError(f"A worker cannot see {path}. Put the files where every worker has them at that path.")
    return scan(path, **reading)


def _open(path: Path, reading: Keywords, names: list[str] | None) -> Matrix:
    return _scan(path, reading).matrix(names)


def _describe(opener: "partial[Matrix]") -> _File:
    path, reading, names = opener.args
    found = _scan(path, reading)
    matrix = found.matrix(names)
    shape = (found.shape[ROWS], len(names) if names else found.shape[COLUMNS])
    if isinstance(matrix, Source):
        chunk_shape = matrix.chunk_shape if matrix.on_disk else shape  # One that is loaded whole is best used at once.
        return _File(shape, matrix.dtype, matrix.nonzeros is not None, matrix.storage.bytes, chunk_shape)
    dtype = next((chunk.dtype for chunk in matrix), F32)
    if not is_long(dtype):  # Those come only where floats would lose digits.
        dtype = np.promote_types(dtype, F32)  # A later row may have a missing value.
    if (size := math.prod(shape) * dtype.itemsize) > _MAX_TASK_BYTES:
        raise ValueError(
            f"{path} can be read only from its start, so one worker would hold all {format_bytes(size)} of it. "
            f"Split it into files of under {format_bytes(_MAX_TASK_BYTES)}, use .npy or Zarr, or leave out --scheduler."
        )
    return _File(shape, dtype, False, size, shape)


def _read(rows: slice, columns: slice, dtype: DType, sparse: bool, matrix: Matrix) -> Array:
    pieces = [matrix.read(rows, columns)] if isinstance(matrix, Source) else list(matrix)
    for piece in pieces:
        check_conversion("A file", piece, dtype)
        if is_long(dtype) and not is_integer(piece.dtype):
            raise ValueError(rounding_refusal("A file", int(pieces[0].max())))
    block = stack(pieces)
    return (block if sparse else dense(block)).astype(dtype, copy=False)


@dataclass(frozen=True)
class _RowWriter:
    """It writes, and does not map: machines that shared a page would overwrite each other's rows."""

    path: Path
    offset: int

    def __setitem__(self, place: tuple[slice, slice], piece: Array) -> None:
        piece = np.ascontiguousarray(CPU.to_host(piece))
        with self.path.open("r+b") as file:
            file.seek(self.offset + place[ROWS].start * piece[0].nbytes)
            file.write(piece.data)
            file.flush()
            os.fsync(file.fileno())
