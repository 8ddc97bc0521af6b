"""NumPy on threads."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import numpy as np

from gpupca.backends import lapack
from gpupca.backends.base import FLOAT32, FLOAT64, Array, Backend, Blocks, Feed, Rung, Sink, Speeds, T, Work
from gpupca.backends.memory import free_host_memory
from gpupca.backends.threads import BLAS, in_lanes

_RUN = 256  # terms that a float32 sum takes before it moves to float64


class Cpu:
    name = "cpu"
    xp: Any = np
    speeds = Speeds(
        float32=3.6e11, float64=1.7e11, symmetric=0.5, sparse=2e10, memory=2e10, transfer=np.inf, eigh=1.5e10
    )
    block_bytes = 2**19
    largest_order = 32_000  # LAPACK counts its workspace of 2 order**2 in 32 bits.

    def lanes(self) -> int:
        return BLAS.cores()

    def active(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def free_memory(self) -> int:
        return free_host_memory()

    def rungs(self, dtype: np.dtype[Any]) -> tuple[Rung, ...]:
        return FLOAT32, FLOAT64

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        if not isinstance(array, np.ndarray):
            array = array.get() if hasattr(array, "get") else array  # CuPy's way to the host
            if hasattr(array, "nnz"):
                return array if dtype is None else array.astype(dtype)
        return np.asarray(array, dtype)

    def to_host(self, array: Array) -> np.ndarray[Any, Any]:
        return self.asarray(array)

    def fold(self, blocks: Blocks, work: Work[T], merge: Callable[[T, T], T]) -> T:
        def run(spans: Iterator[slice]) -> T:
            with self.active():
                return work(self, ((span, self.asarray(blocks.read(span))) for span in spans))

        lanes = min(blocks.lanes, len(blocks.spans))
        if lanes == 1:
            return run(iter(blocks.spans))
        with BLAS.shared_by(lanes):
            return reduce(merge, in_lanes(blocks.spans, lanes, run))

    def map(self, blocks: Blocks, work: Work[Feed], out: Sink) -> None:
        def store(backend: Backend, feed: Feed) -> None:
            for span, piece in work(backend, feed):
                out[span] = piece

        self.fold(blocks, store, lambda _, __: None)

    def shift(self, block: Array, shift: Array, factor: Array | None, dtype: np.dtype[Any]) -> Array:
        if block.dtype == shift.dtype:
            out = np.empty_like(block)
        else:
            block = out = block.astype(shift.dtype)  # Faster than the cast inside a ufunc.
        _by_column(np.subtract, block, shift, out)
        if factor is not None:
            _by_column(np.multiply, out, factor, out)
        return out.astype(dtype, copy=False)

    def shift_and_sum(
        self, block: Array, shift: Array, factor: Array | None, dtype: np.dtype[Any]
    ) -> tuple[Array, Array]:
        out = self.shift(block, shift, factor, dtype)
        return out, _by_runs(lambda runs: np.ones(runs.shape[1], dtype) @ runs, out, _RUN)

    def squares(self, block: Array) -> Array:
        return _by_runs(lambda runs: np.einsum("rij,rij->rj", runs, runs), block, _RUN)

    def cross(self, block: Array, rung: Rung) -> Array:
        return block.T @ block

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def eigh(self, matrix: Array, count: int, enough: float = np.inf) -> tuple[Array, Array]:
        return lapack.eigh(matrix, count, enough)

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        _, values, vectors = np.linalg.svd(matrix, full_matrices=False)
        return values, vectors.T

    def triangle(self, matrix: Array) -> Array:
        return lapack.triangle(matrix)

    def cholesky(self, matrix: Array) -> Array:
        return np.linalg.cholesky(matrix, upper=True)


def _by_column(operation: np.ufunc, block: Array, values: Array, out: Array) -> None:
    """Broadcast one value per column. NumPy pays for each row, so short rows are joined into long ones."""
    rows, width = block.shape
    joined = 2048 // width
    if joined > 1 and rows >= 8 * joined and block.flags.c_contiguous:
        whole, long = rows - rows % joined, joined * width
        tiled = values[None].repeat(joined, axis=0).reshape(long)
        operation(block[:whole].reshape(-1, long), tiled, out=out[:whole].reshape(-1, long))
        block, out = block[whole:], out[whole:]
    operation(block, values, out=out)


def _by_runs(total: Callable[[Array], Array], block: Array, run: int) -> Array:
    """Apply `total` to a stack of runs of rows, and add its results in float64."""
    rows, width = block.shape
    whole = rows - rows % run
    if not whole:
        return total(block[None])[0].astype(np.float64, copy=False)
    result = np.add.reduce(total(block[:whole].reshape(-1, run, width)), axis=0, dtype=np.float64)
    if whole < rows:
        result += total(block[None, whole:])[0]
    return result


CPU = Cpu()
