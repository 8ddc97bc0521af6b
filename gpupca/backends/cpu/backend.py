"""NumPy on threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np

from gpupca._types import Array, DType, HostArray, T
from gpupca.backends.cpu import openblas
from gpupca.backends.cpu.memory import recently_free
from gpupca.backends.cpu.threads import BLAS, IN_THREAD, in_threads, threads_for
from gpupca.backends.protocol import FLOAT32, FLOAT64, Backend, Blocks, Feed, Precision, Sink, Speeds, Work

_RUN, _SHORT_RUN = 256, 32  # terms that a float32 sum takes before it moves to float64
_SHARED_PRODUCT = 5e7  # multiplications that repay threads


class Cpu(Backend):
    name = "cpu"
    xp: Any = np
    speeds = Speeds(
        float32=3.6e11, float64=1.7e11, symmetric=0.5, sparse=5e10, memory=2e10, transfer=np.inf, eigh=1.5e10
    )
    block_bytes = 2**21
    largest_order = 32_000  # LAPACK counts its workspace of 2 order**2 in 32 bits.

    def n_threads(self) -> int:
        return 1 if IN_THREAD.get() else BLAS.cores()

    @contextmanager
    def active(self) -> Iterator[None]:
        with np.errstate(all="ignore"), BLAS.limit(1):
            yield

    def free_memory(self) -> int:
        return recently_free()

    def precisions(self, dtype: DType) -> tuple[Precision, ...]:
        return FLOAT32, FLOAT64

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        if not isinstance(array, np.ndarray):
            array = array.get() if hasattr(array, "get") else array  # CuPy's way to the host
            if hasattr(array, "nnz"):
                return array if dtype is None else array.astype(dtype)
        return np.asarray(array, dtype)

    def to_host(self, array: Array) -> HostArray:
        return self.asarray(array)

    def fold(self, blocks: Blocks, work: Work[T], merge: Callable[[T, T], T]) -> T:
        def with_block(span: slice) -> tuple[slice, Array]:
            return span, self.asarray(blocks.read(span))

        if len(blocks.spans) == 1:
            return work(self, map(with_block, blocks.spans))
        n_threads = min(blocks.n_threads, len(blocks.spans))
        with BLAS.limit(max(self.n_threads() // n_threads, 1)):
            return reduce(merge, in_threads(blocks.spans, n_threads, partial(work, self), with_block))

    def map(self, blocks: Blocks, work: Work[Feed], out: Sink) -> None:
        def store(backend: Backend, feed: Feed) -> None:
            for span, piece in work(backend, feed):
                out[span] = piece

        self.fold(blocks, store, lambda _, __: None)

    def shift(self, block: Array, shift: Array, factor: Array | None, dtype: DType) -> Array:
        if block.dtype == shift.dtype:
            out = np.empty_like(block)
        else:
            block = out = block.astype(shift.dtype)  # Faster than the cast inside a ufunc.
        _by_column(np.subtract, block, shift, out)
        if factor is not None:
            _by_column(np.multiply, out, factor, out)
        return out.astype(dtype, copy=False)

    def shift_and_sum(self, block: Array, shift: Array, dtype: DType) -> tuple[Array, Array]:
        out = self.shift(block, shift, None, dtype)
        return out, _by_runs(lambda runs: np.ones(runs.shape[1], dtype) @ runs, out, _RUN)

    def squares(self, block: Array) -> Array:
        return _by_runs(lambda runs: np.einsum("rij,rij->rj", runs, runs), block, _SHORT_RUN)

    def round(self, block: Array, bits: int, seed: int) -> Array:
        exact = block.astype(np.float64)
        step = 1 << (24 - bits)
        patterns = block.view(np.uint32)
        patterns += np.random.default_rng(seed).integers(step, size=block.shape, dtype=np.uint32)
        patterns &= ~np.uint32(step - 1)
        errors = block - exact
        return np.stack([terms.sum(axis=0) for terms in (exact**2, exact * errors, (exact * errors) ** 2, errors**2)])

    def syrk(self, block: Array, precision: Precision) -> Array:
        rows, order = block.shape
        suits = order in (range(8, 225) if block.itemsize == 8 else range(24, 129))
        if suits and rows >= 1024 and block.flags.c_contiguous and BLAS.has_small_kernels:
            return openblas.syrk_by_strips(block)
        with threads_for(rows * order**2):
            return block.T @ block

    def matmul(self, a: Array, b: Array) -> Array:
        if hasattr(a, "nnz") or a.size * b.shape[-1] <= openblas.UNPACKED:
            return a @ b
        if not IN_THREAD.get() and a.size * b.shape[-1] >= _SHARED_PRODUCT:
            return _shared_product(a, b, self.n_threads())
        suits = 32 * b.size <= openblas.UNPACKED and a.flags.c_contiguous and b.flags.c_contiguous
        return openblas.product_by_runs(a, b) if suits and BLAS.has_small_kernels else a @ b

    def eigh(self, matrix: Array, count: int, enough: float = np.inf) -> tuple[Array, Array]:
        return openblas.eigh(matrix, count, enough)

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        with threads_for(20 * matrix.size * min(matrix.shape)):
            _, values, vectors = np.linalg.svd(matrix, full_matrices=False)
        return values, vectors.T

    def qr_r(self, matrix: Array) -> Array:
        return openblas.qr_r(matrix)

    def cholesky(self, matrix: Array) -> Array:
        return np.linalg.cholesky(matrix, upper=True)


def _shared_product(a: Array, b: Array, n_threads: int) -> Array:
    """`a @ b` on our own threads, split along its longest dimension."""
    rows, inner = a.shape
    columns = b.shape[1]
    longest = max(rows, inner, columns)
    spans = [slice(i * longest // n_threads, (i + 1) * longest // n_threads) for i in range(n_threads)]
    if longest not in (rows, columns):
        return sum(in_threads(spans, n_threads, lambda own: sum(a[:, span] @ b[span] for span in own)))
    out = np.empty((rows, columns), a.dtype)
    parts = [(a[span], b, out[span]) if longest == rows else (a, b[:, span], out[:, span]) for span in spans]
    in_threads(parts, n_threads, lambda own: [np.matmul(*part) for part in own])
    return out


def _by_column(operation: np.ufunc, block: Array, values: Array, out: Array) -> None:
    """Broadcast one value per column. NumPy pays for each row, so short rows are joined into long ones."""
    rows, width = block.shape
    joined = 2048 // width
    if joined > 1 and rows >= 8 * joined and block.flags.c_contiguous:
        whole = rows - rows % joined
        long = joined * width
        tiled = values[None].repeat(joined, axis=0).reshape(long)
        operation(block[:whole].reshape(-1, long), tiled, out=out[:whole].reshape(-1, long))
        operation(block[whole:], values, out=out[whole:])
    else:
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
