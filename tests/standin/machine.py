"""MultiGpuBackend, their memory, streams and events.

Arithmetic happens at once. Copies are queued, and land only when something waits for them.
"""

import ctypes
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field

import numpy as np

current = None  # the installed Machine
_queues = threading.RLock()


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


class Misuse(AssertionError):
    """Something that a real GPU would get wrong without a word."""


@dataclass
class Gpu:
    id: int
    memory: int = 16 * 2**30
    capability: tuple = (9, 0)
    tf32: str = "round"  # or "truncate", or "unsupported", or "always", even for plain float32
    bias: float = 5e-9  # by which tensor cores shrink a sum, for each of its terms
    idle: int = 0  # bytes in the pool that nothing uses
    limit: int = 0  # the pool's
    used: int = 0
    peak: int = 0
    waits: int = 0  # times that the host waited for a value
    pool_freed: int = 0
    uploaded: int = 0  # bytes
    downloaded: int = 0

    def __post_init__(self):
        self.null_stream = Stream(gpu=self)


class _Thread(threading.local):
    gpu = 0
    linalg = "ignore"

    def __init__(self):
        self.streams = {}
        self.outer = []


@dataclass
class Machine:
    gpus: list
    driver: bool = True
    missing: set = field(default_factory=set)  # libraries: "cublas", "cusolver", "nvrtc"
    failing: dict = field(default_factory=dict)  # factorisation -> "status", "nan" or "error"
    pinned_limit: float = float("inf")
    pinned: int = 0  # bytes ever pinned
    thread: _Thread = field(default_factory=_Thread)
    allocations: weakref.WeakValueDictionary = field(default_factory=weakref.WeakValueDictionary)


def gpu():
    return current.gpus[current.thread.gpu]


def load(library):
    if library in current.missing:
        raise ImportError(f"lib{library}.so.12: cannot open shared object file: No such file or directory")


def get_current_stream():
    return current.thread.streams.get(current.thread.gpu) or gpu().null_stream


def owner(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Memory:
    """One allocation, shared by its views."""

    size = 0

    def __init__(self, root):
        self.root, self.gpu = root, gpu()
        with _queues:
            if self.gpu.used + root.nbytes > (self.gpu.limit or self.gpu.memory):
                raise OutOfMemoryError(f"Out of memory allocating {root.nbytes:,} bytes")
            self.size = root.nbytes
            self.gpu.used += self.size
            self.gpu.peak = max(self.gpu.peak, self.gpu.used)
        self.stream = get_current_stream()
        self.stream.clock += 1
        self.born = self.stream.clock
        current.allocations[id(root)] = self

    def __del__(self):
        self.gpu.used -= self.size


def strided(address, dtype, shape, strides):
    """A NumPy view from a device pointer, checked to lie within one allocation on the current GPU."""
    dtype = np.dtype(dtype)
    reach = [(length - 1) * stride * dtype.itemsize for length, stride in zip(shape, strides, strict=True)]
    low, high = (
        address + sum(min(r, 0) for r in reach),
        address + sum(max(r, 0) for r in reach) + dtype.itemsize,
    )
    for reference in current.allocations.valuerefs():
        if (memory := reference()) is not None and memory.gpu is gpu():
            start, stop = np.lib.array_utils.byte_bounds(memory.root)
            if start <= low and high <= stop:
                buffer = (ctypes.c_char * (high - low)).from_address(low)
                return np.ndarray(shape, dtype, buffer, address - low, [s * dtype.itemsize for s in strides])
    raise Misuse("illegal memory access")


class Device:
    def __init__(self, device=None):
        self.id = current.thread.gpu if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __hash__(self):
        return self.id

    def __enter__(self):
        if not 0 <= self.id < len(current.gpus):
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        current.thread.outer.append(current.thread.gpu)
        current.thread.gpu = self.id
        return self

    def __exit__(self, *error):
        current.thread.gpu = current.thread.outer.pop()

    def synchronize(self):
        current.gpus[self.id].null_stream.synchronize()


class Stream:
    def __init__(self, non_blocking=False, *, gpu=None):
        self.gpu = gpu or current.gpus[current.thread.gpu]
        self.queue = deque()
        self.queued = 0  # copies, ever
        self.clock = 0  # allocations, ever
        self.after = {}  # other stream -> its clock at the latest event that this one has waited for

    def __enter__(self):
        current.thread.outer.append(get_current_stream())
        current.thread.streams[self.gpu.id] = self
        return self

    def __exit__(self, *error):
        current.thread.streams[self.gpu.id] = current.thread.outer.pop()

    def copy(self, memory, device, host, upload):
        """Queue a copy. As in CuPy, this keeps neither side alive."""
        if memory.gpu is not self.gpu:
            raise Misuse("a copy on another GPU's stream")
        if memory.stream is not self and self.after.get(memory.stream, 0) < memory.born:
            raise Misuse("a copy did not wait for the stream that made the array")
        alive = weakref.ref(memory), weakref.ref(owner(host))
        address, size = host.ctypes.data, host.nbytes

        def land():
            if any(reference() is None for reference in alive):
                raise Misuse("memory was freed while a copy was queued")
            ends = (device.ctypes.data, address) if upload else (address, device.ctypes.data)
            ctypes.memmove(*ends, size)

        with _queues:
            self.gpu.uploaded += size * upload
            self.gpu.downloaded += size * (not upload)
            self.queue.append(land)
            self.queued += 1

    def run(self, until=None):
        with _queues:
            while self.queue and (until is None or self.queued - len(self.queue) < until):
                self.queue.popleft()()

    def synchronize(self):
        self.run()

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.synchronize()
        self.after[event.stream] = event.clock


class Event:
    stream, clock = None, 0

    def __init__(self, block=False, disable_timing=False):
        self.gpu = gpu()

    def record(self, stream=None):
        stream = stream or get_current_stream()
        if stream.gpu is not self.gpu:
            raise CUDARuntimeError("cudaErrorInvalidResourceHandle: invalid resource handle")
        self.stream, self.position, self.clock = stream, stream.queued, stream.clock

    def synchronize(self):
        if self.stream:
            self.stream.run(self.position)


class MemoryPool:
    def free_bytes(self):
        return gpu().idle

    def used_bytes(self):
        return gpu().used

    def get_limit(self):
        return gpu().limit

    def set_limit(self, size=None):
        gpu().limit = size or 0

    def free_all_blocks(self):
        gpu().pool_freed += 1


class PinnedMemoryPool:
    def free_all_blocks(self):
        pass


def empty_pinned(shape, dtype=float, order="C"):
    array = np.empty(shape, dtype, order)
    size = 1 << (array.nbytes - 1).bit_length()
    if current.pinned + size > current.pinned_limit:
        raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
    current.pinned += size
    return array


def getDeviceCount():
    if not current.driver:
        raise CUDARuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient")
    return len(current.gpus)


def getDevice():
    return current.thread.gpu


def getDeviceProperties(device):
    chosen = current.gpus[device]
    major, minor = chosen.capability
    return {
        "name": b"Stand-in",
        "major": major,
        "minor": minor,
        "totalGlobalMem": chosen.memory,
        "multiProcessorCount": 132,
    }


def memGetInfo():
    return gpu().memory - gpu().used, gpu().memory
