"""What each solver would cost in time and memory, from shapes and nominal speeds alone.

The constants are fitted to benchmarks, and need only be good enough to rank the solvers. A pass reads `length` vectors
of `dim` values each: the rows of the matrix, or its columns.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from gpupca._types import SolverName
from gpupca.backends.protocol import Backend, Speeds
from gpupca.options import Problem
from gpupca.sources.base import COLUMNS, ROWS, StorageInfo

_DISK_RATE = 3e9  # bytes/s
_DISK_READ = 2**20  # bytes, at least
_THREAD_SECONDS = 5e-4  # the least work that repays a thread
_STAGED_BLOCKS = 4  # in flight from a disk or to a GPU
_MAX_SHUFFLE = 3  # passes' worth of reading that Dask takes to rechunk
_LARGE_BLOCK = 4e6  # values; the allocator reuses blocks of up to this size instead of mapping new pages
_LONGEST_SPARSE_BLOCK = 2**16  # vectors; one float32 sum runs over all of a block's
_MOMENTS_BYTES = 64  # for each feature
_EIGENPROBLEM_BYTES = 48  # for each entry of the matrix
_NARROW_PENALTY = 100  # BLAS takes as long as if there were this many more columns.
_LANCZOS_BUDGET = 0.3  # of a direct eigensolver's time


class DeviceSpec(NamedTuple):
    speeds: Speeds
    n_threads: int
    block_bytes: int
    largest_order: int
    memory: float

    @classmethod
    def of(cls, backend: Backend, threads: int | None, memory: float) -> "DeviceSpec":
        n_threads = min(backend.n_threads(), threads) if threads else backend.n_threads()
        return cls(backend.speeds, n_threads, backend.block_bytes, backend.largest_order, memory)


class Workload(NamedTuple):
    storage: StorageInfo
    n_components: int  # for a variance ratio, the most that it could need
    by_ratio: bool
    float32: bool  # whether the tolerance allows it
    cached: bool = False  # whether the blocks stay on the GPU after the first pass

    @property
    def itemsize(self) -> int:
        return 4 if self.float32 else 8

    def flop_rate(self, speeds: Speeds) -> float:
        return speeds.float32 if self.float32 else speeds.float64


class Route(NamedTuple):
    """One solver on one side of the matrix, with its blocks and its cost."""

    solver: SolverName
    axis: int
    block_size: int  # along the axis
    n_threads: int
    passes: float
    seconds: float
    bytes: float  # peak working memory; above the device's if the route does not fit
    krylov_block: int = 0  # vectors in one pass
    krylov_capacity: int = 0  # and in the basis


class MemoryCost(NamedTuple):
    """A pass takes `fixed + n_threads * (per_thread + block_size * per_vector)` bytes."""

    fixed: float
    per_thread: float
    per_vector: float
    best_block_size: float


class LanczosOptions(NamedTuple):
    block: int
    capacity: int  # basis vectors that memory allows
    steps: int  # that it should take; it is given twice as many
    has_fallback: bool = False  # if so, it gives up as soon as `steps` look too few
    seed: int = 0


@lru_cache(maxsize=64)
def routes(workload: Workload, device: DeviceSpec) -> tuple[Route, ...]:
    """Every solver from both sides, quickest first."""
    every = (cost(workload, device, axis) for cost in (_covariance, _qr, _krylov) for axis in (ROWS, COLUMNS))
    return tuple(sorted(every, key=lambda route: route.seconds))


def fit_blocks(
    storage: StorageInfo, axis: int, cost: MemoryCost, device: DeviceSpec, seconds: float
) -> tuple[int, int, float]:
    """The block size, threads and bytes of the best pass that fits, or of the smallest if none does."""
    length, dim = storage.sides(axis)
    is_staged = storage.on_disk or (device.speeds.transfer < math.inf and not storage.on_gpu)
    per_vector = cost.per_vector + (_STAGED_BLOCKS * storage.bytes / max(length, 1) if is_staged else 0)
    chunk = storage.chunk_shape[axis] if storage.chunk_shape[axis] < length or storage.on_disk else 1
    best = max(cost.best_block_size, chunk, _DISK_READ / (dim * storage.itemsize) if storage.on_disk else 1)

    n_threads = max(min(device.n_threads, int(seconds / _THREAD_SECONDS), length // chunk), 1)
    while True:  # Fewer threads are better than blocks of under an eighth of the best size.
        room = ((device.memory - cost.fixed) / n_threads - cost.per_thread) / per_vector
        if n_threads == 1 or room >= min(best, length / n_threads) / 8:
            break
        n_threads -= 1

    largest = int(max(min(best, room, length), 1))
    blocks_per_thread = math.ceil(length / (n_threads * largest)) or 1
    size = max(math.ceil(length / (n_threads * blocks_per_thread)), 1)
    if chunk <= size < length:
        size -= size % chunk
    return size, n_threads, cost.fixed + n_threads * (cost.per_thread + size * per_vector)


def reading_seconds(storage: StorageInfo, axis: int, block_size: int, speeds: Speeds) -> float:
    """To deliver every block once."""
    rereads = max(min(storage.chunk_shape[axis], storage.shape[axis]) / block_size, 1)
    if storage.conversion_bytes:
        rereads = 1
    if storage.remote:
        rereads = min(rereads, _MAX_SHUFFLE)
    rate = _DISK_RATE if storage.on_disk else 8 * speeds.memory
    return storage.bytes * (rereads / rate + (0 if storage.on_gpu else 1 / speeds.transfer))


def _passes_seconds(workload: Workload, axis: int, block_size: int, speeds: Speeds, passes: float) -> float:
    later = workload.storage._replace(on_disk=False, on_gpu=True) if workload.cached else workload.storage
    first = reading_seconds(workload.storage, axis, block_size, speeds)
    return first + (passes - 1) * reading_seconds(later, axis, block_size, speeds)


def _common_bytes(storage: StorageInfo, axis: int) -> float:
    """The columns' moments, and a copy of a sparse matrix that is read across its format."""
    return _MOMENTS_BYTES * storage.shape[1] + (storage.conversion_bytes if storage.chunk_shape[axis] > 1 else 0)


def _direct(
    solver: SolverName,
    workload: Workload,
    device: DeviceSpec,
    axis: int,
    cost: MemoryCost,
    in_pass: float,
    after: float,
) -> Route:
    """A solver that takes `in_pass` seconds to reduce the matrix to (dim, dim), and `after` to factorise that."""
    storage = workload.storage
    speeds = device.speeds
    length, dim = storage.sides(axis)
    in_pass += length * dim * workload.itemsize / speeds.memory  # to shift the blocks
    size, n_threads, peak = fit_blocks(storage, axis, cost, device, in_pass)
    passes = 1 if axis == ROWS else 2
    seconds = in_pass + after + _passes_seconds(workload, axis, size, speeds, passes)
    if axis == COLUMNS:  # The second pass finds the components.
        k = workload.n_components / (4 if workload.by_ratio else 1)
        seconds += 1e-4 + 2 * storage.n_values * (k + 16) / workload.flop_rate(speeds)
    peak = max(peak, cost.fixed + _EIGENPROBLEM_BYTES * dim**2) if dim <= device.largest_order else math.inf
    return Route(solver, axis, size, n_threads, passes, seconds, peak)


def _covariance(workload: Workload, device: DeviceSpec, axis: int) -> Route:
    speeds = device.speeds
    length, dim = workload.storage.sides(axis)
    # A block must be long enough that adding its product to the total costs little beside making it.
    long_enough = min(16 * dim, max(_LARGE_BLOCK / dim, min(3 * dim, 8192)))
    best = max(device.block_bytes / workload.itemsize / dim, long_enough)
    n_matrices = 6 if workload.float32 and speeds.transfer < math.inf else 3  # Tensor cores' bias takes three more.
    cost = MemoryCost(_common_bytes(workload.storage, axis), 8 * n_matrices * dim**2, 24 * dim, best)

    symmetric = speeds.symmetric if workload.float32 else max(speeds.symmetric, 0.5)  # Tensor cores skip float64.
    in_pass = 2 * symmetric * length * dim * (dim + _NARROW_PENALTY) / workload.flop_rate(speeds)
    kept = workload.n_components / dim
    of_full_eigh = 0.7 if workload.by_ratio else min(0.3 + 2 * kept, 1.2, 0.05 + 800 / dim + 4 * kept)
    after = 2e-4 + dim**2 * (300 / speeds.memory + of_full_eigh * dim / speeds.eigh)
    return _direct("covariance_eigh" if axis == ROWS else "gram", workload, device, axis, cost, in_pass, after)


def _qr(workload: Workload, device: DeviceSpec, axis: int) -> Route:
    speeds = device.speeds
    length, dim = workload.storage.sides(axis)
    best = max(device.block_bytes / 8 / dim, min(16 * dim, _LARGE_BLOCK / dim), 2 * dim)
    cost = MemoryCost(_common_bytes(workload.storage, axis) + 24 * dim**2, 32 * dim**2, 40 * dim, best)
    rank = min(length, dim)
    in_pass = 6 * length * dim * (rank + _NARROW_PENALTY) / speeds.float64
    latency = 3e-4 if speeds.transfer == math.inf else 3e-3
    after = latency + rank * dim * (4 * rank / speeds.eigh + 2000 / speeds.memory)
    # SciPy's QR holds the interpreter's lock, so its own threads must share the work.
    return _direct("full", workload, device._replace(n_threads=1), axis, cost, in_pass, after)


def _krylov(workload: Workload, device: DeviceSpec, axis: int) -> Route:
    storage = workload.storage
    speeds = device.speeds
    length, dim = storage.sides(axis)
    is_sparse = storage.nonzeros is not None
    k = max(workload.n_components // 16, 1) if workload.by_ratio else workload.n_components  # For a ratio, a guess.
    block = krylov_block(k, dim, is_sparse and not storage.on_disk)
    steps = expected_steps(k, block, 1e-4 if workload.float32 else 1e-8) * (1.5 if is_sparse else 1)
    per_step, best = _krylov_products(workload, device, axis, block)

    vector_bytes = 8 * dim
    n_certain = 0 if workload.by_ratio else k
    shortest = min(max(n_certain, 1) + 3 * block, dim)
    fixed = _common_bytes(storage, axis) + vector_bytes * (shortest + 6 * block + n_certain)
    cost = MemoryCost(fixed, 3 * vector_bytes * block, 24 * storage.n_values / max(length, 1) + 16 * block, best)
    # Blocks get half of what is spare, and the basis the rest.
    half = max((device.memory + fixed) / 2, min(device.memory, fixed + cost.per_thread + 2**16))
    size, n_threads, peak = fit_blocks(storage, axis, cost, device._replace(memory=half), per_step)

    longest = dim if workload.by_ratio else min(longest_basis(k, block) + 4 * k, dim)
    spare = max(device.memory - peak, 0) / (2 if workload.by_ratio else 1)
    projection_bytes = 40 * min(longest, shortest + (spare / 40) ** 0.5)  # a row in each of five small matrices
    capacity = int(min(shortest + spare / (vector_bytes + projection_bytes), longest))
    peak += vector_bytes * (capacity - shortest)

    basis = min(capacity, steps * block)
    per_step += 5e-4 + dim * basis * (6 * block / speeds.float64 + 8 / speeds.memory) + basis**3 / speeds.eigh
    passes = steps + (1 if axis == ROWS else 2)
    seconds = passes * per_step + _passes_seconds(workload, axis, size, speeds, passes)
    return Route("krylov", axis, size, n_threads, passes, seconds, peak, block, capacity)


def _krylov_products(workload: Workload, device: DeviceSpec, axis: int, block: int) -> tuple[float, float]:
    """The seconds of one pass's products, and its best block size."""
    storage = workload.storage
    speeds = device.speeds
    length, dim = storage.sides(axis)
    if storage.nonzeros is None:
        sweeps = 1 if storage.itemsize == workload.itemsize else 2  # A cast is one more.
        per_value = 4 * block / (0.8 * workload.flop_rate(speeds)) + sweeps * workload.itemsize / speeds.memory
        return storage.n_values * per_value, max(device.block_bytes / 4 / dim, 512)
    seconds = storage.n_values * (block * workload.itemsize + 64) / speeds.sparse
    best = max(device.block_bytes, 100 * dim) * length / max(storage.n_values, length)
    return seconds, min(best, max(_LONGEST_SPARSE_BLOCK, dim))


def lanczos_for_matrix(dim: int, problem: Problem, speeds: Speeds) -> LanczosOptions | None:
    """Options for the leading eigenpairs of a (dim, dim) matrix, or None if a direct eigensolver would be quicker."""
    block = krylov_block(problem.n_pairs, dim)
    per_step = 1e-3 + 4 * dim**2 * max(block / speeds.float64, 1 / speeds.memory)
    affordable = int(_LANCZOS_BUDGET * dim**3 / speeds.eigh / per_step)
    if affordable <= 1.5 * expected_steps(problem.n_pairs, block, problem.tol):
        return None
    return LanczosOptions(block, dim, affordable, has_fallback=True)


def krylov_block(k: int, dim: int, is_sparse: bool = False) -> int:
    """Narrow blocks need the fewest products, and wide ones the fewest passes. Sparse products gain less from width."""
    return min(16 if k <= (96 if is_sparse else 32) else 32, dim)


def expected_steps(k: int, block: int, tol: float) -> float:
    """On a spectrum that decays as real data's do."""
    return 1.5 - 0.7 * math.log10(tol) + 3.5 * k / block


def longest_basis(k: int, block: int) -> int:
    """Beyond it, orthogonalising costs more than a restart loses."""
    return max(4 * k, 2 * k + 10 * block)
