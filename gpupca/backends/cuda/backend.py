"""One GPU as a Backend."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import cupy
import numpy as np

from gpupca._types import Array, DType, HostArray, T
from gpupca.backends.cuda import columns, linalg, pipeline, products, sparse
from gpupca.backends.protocol import FLOAT32, FLOAT64, Backend, Blocks, Feed, Precision, Sink, Speeds, Work

DATA_CENTRE = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}  # compute capabilities with fast float64
# The CUDA libraries have no common class for running out of memory, but name the status in their messages.
OUT_OF_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "_STATUS_ALLOC_FAILED")
_IDLE_BYTES = 2**24  # that may stay in the pool after a job, so that small jobs do not wait for the driver

runtime = cupy.cuda.runtime
OPENED: dict[int, "Cuda"] = {}
FAILED: dict[int, str] = {}  # why a GPU's probe failed


def check_version() -> None:
    """Older releases lack what we use, or pass kernels' arguments otherwise, which can end a process's use of CUDA."""
    if tuple(map(int, cupy.__version__.split(".")[:2])) < (14, 2):
        raise ImportError(f"gpupca needs 14.2 or later, and this is {cupy.__version__}")


def opened(device_id: int) -> "Cuda":
    """The GPU's backend. CuPy loads the toolkit's libraries late, so use each of them once."""
    if device_id in OPENED:
        return OPENED[device_id]
    backend = Cuda(device_id)
    with backend.active():
        products.test_float32()
        block = backend.asarray(np.array([[4.0, 1.0], [1.0, 3.0]]))
        block = backend.shift(block, backend.asarray(np.ones(2)), None, FLOAT64.dtype)
        values = backend.to_host(backend.eigh(backend.syrk(block, FLOAT64), 2)[0])
    if not np.allclose(values, [9, 4]):
        raise ArithmeticError(f"a probe gave the eigenvalues {values}, not 9 and 4")
    return OPENED.setdefault(device_id, backend)


class Cuda(Backend):
    """Work is queued on the caller's current stream, so it is ordered with the caller's own."""

    def __init__(self, device_id: int) -> None:
        properties = runtime.getDeviceProperties(device_id)
        self.device_id = device_id
        self.name = f"cuda:{device_id}"
        self.xp = cupy
        self.model: str = properties["name"].decode()
        self.capability: tuple[int, int] = properties["major"], properties["minor"]
        self.total_memory: int = properties["totalGlobalMem"]
        self.speeds = _speeds(self.capability, properties["multiProcessorCount"])
        # Large enough that the GPU, not Python, sets the pace.
        self.block_bytes = min(2**29, self.total_memory // 64)
        # The eigensolver needs six matrices beside the one that it is given.
        self.largest_order = min(linalg.LARGEST_ORDER, math.isqrt(self.total_memory // (8 * 8)))
        self.has_run: set[str] = set()  # kinds of job
        self._tested: dict[Precision, Precision | None] = {}

    def describe(self) -> str:
        with self.active():
            names = ", ".join(precision.name for precision in self.precisions(np.dtype(np.int8)))  # It has them all.
            memory = f"{self.free_memory() / 1e9:.1f} of {self.total_memory / 1e9:.1f} GB free"
        return f"{self.name}: {self.model}, {memory}, precisions: {names}"

    def n_threads(self) -> int:
        return 1

    @contextmanager
    def active(self) -> Iterator[None]:
        with cupy.cuda.Device(self.device_id), np.errstate(all="ignore"):
            try:
                yield
            except (MemoryError, RuntimeError) as error:
                if not isinstance(error, MemoryError) and not any(s in str(error) for s in OUT_OF_MEMORY):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the arrays of the failed attempt
                cupy.get_default_memory_pool().free_all_blocks()
                cupy.get_default_pinned_memory_pool().free_all_blocks()
                if isinstance(error, MemoryError):
                    raise
                raise MemoryError(f"{self.name} ran out of memory: {error}") from error

    def free_memory(self) -> int:
        with cupy.cuda.Device(self.device_id):
            pool = cupy.get_default_memory_pool()
            free = runtime.memGetInfo()[0] + pool.free_bytes()
            if free < self.total_memory // 4 and not _allocates_from(pool):
                return self.total_memory // 4  # Another's pool, such as RMM's, may hold idle memory that we cannot see.
            limit = pool.get_limit()
            return max(min(free, limit - pool.used_bytes()), 0) if limit else free

    def release_memory(self) -> None:
        """PyTorch, JAX and other processes cannot use what lies idle in CuPy's pool."""
        with cupy.cuda.Device(self.device_id):
            if (pool := cupy.get_default_memory_pool()).free_bytes() > _IDLE_BYTES:
                pool.free_all_blocks()

    def precisions(self, dtype: DType) -> tuple[Precision, ...]:
        tensor = [products.FLOAT16, products.TF32] if dtype.itemsize == 1 else [products.TF32]
        return (*filter(None, map(self._test, tensor)), FLOAT32, FLOAT64)

    def _test(self, precision: Precision) -> Precision | None:
        if precision not in self._tested:
            with self.active():
                self._tested[precision] = products.tested(precision, self.capability)
        return self._tested[precision]

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        array = pipeline.place(array)
        return array if dtype is None or array.dtype == dtype else array.astype(dtype)

    def to_host(self, array: Array) -> HostArray:
        return array.get() if pipeline.resident(array) else array

    def fold(self, blocks: Blocks, work: Work[T], merge: Callable[[T, T], T]) -> T:
        with self.active(), closing(pipeline.feed(blocks)) as feed:
            return work(self, feed)

    def map(self, blocks: Blocks, work: Work[Feed], out: Sink) -> None:
        with self.active(), closing(pipeline.feed(blocks)) as feed:
            pipeline.drain(work(self, feed), out)

    def shift(self, block: Array, shift: Array, factor: Array | None, dtype: DType) -> Array:
        return columns.shifted(block, shift, factor, dtype)[0]

    def shift_and_sum(self, block: Array, shift: Array, dtype: DType) -> tuple[Array, Array]:
        shifted, sums = columns.shifted(block, shift, None, dtype)
        return shifted, sums.sum(axis=1)

    def matmul(self, a: Array, b: Array) -> Array:
        dtype = np.promote_types(np.promote_types(a.dtype, np.float32), np.promote_types(b.dtype, np.float32))
        if sparse.on_gpu(a):
            return self.asarray(sparse.tidy(a), dtype) @ b.astype(dtype, copy=False)
        return products.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False))

    squares = staticmethod(columns.squares)
    round = staticmethod(columns.round_at_random)
    syrk = staticmethod(products.syrk)
    eigh = staticmethod(linalg.eigh)
    svd = staticmethod(linalg.svd)
    qr_r = staticmethod(linalg.qr_r)
    cholesky = staticmethod(linalg.cholesky)


def _allocates_from(pool: Any) -> bool:
    before = pool.used_bytes()
    try:
        probe = cupy.empty(1)
    except MemoryError:
        return True
    return pool.used_bytes() >= before + probe.nbytes


def _speeds(capability: tuple[int, int], processors: int) -> Speeds:
    """Estimates from data sheets, scaled by the GPU's number of multiprocessors."""
    float32 = processors * (3.5e11 if capability > (8, 0) else 1.7e11)
    fast = capability in DATA_CENTRE
    memory = processors * (9e9 if fast else 3.5e9)
    return Speeds(
        float32=float32,
        float64=float32 if fast else float32 / 48,
        symmetric=0.15 if fast and capability >= (8, 0) else 1.0,  # these have fast tensor cores for B.T @ B
        sparse=memory,
        memory=memory,
        transfer=2e10,
        eigh=3e11 if fast else 6e10,
    )
