"""Choose a device, and account for what a job costs a GPU beyond its arithmetic: start-up, and idle memory."""

import os
import re
import sys
import warnings
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from gpupca.backends import cuda
from gpupca.backends.cpu import CPU
from gpupca.backends.multi_gpu import MultiGpuBackend
from gpupca.backends.protocol import Backend
from gpupca.errors import DeviceError, Hint, Message

JobKind = Literal["fit", "transform", "batch-fit", "batch-transform"]  # Each needs kernels of its own.

_DEVICE = re.compile(r"auto|cpu|cuda(:all|:\d+(,\d+)*)?")
_COMPILE_SECONDS = 20.0  # for a job's kernels, with an empty cache
_START_SECONDS = 3.0  # for CUDA and its libraries
_LOAD_SECONDS = 0.5  # for kernels that are in the cache
_LAUNCH_SECONDS = 0.01  # for a job's many small operations
_UPLOAD_RATE = 1e10  # bytes/s
_RATED_CORES = 2  # that the CPU's nominal speeds are for

_JOB: ContextVar["Job | None"] = ContextVar("job", default=None)


def device_name(device: Any) -> Any:
    """A list of GPUs, such as [0, 2] or ["cuda:0", "cuda:2"], as "cuda:0,2". Anything else is left as it is."""
    if not isinstance(device, (list, tuple, range)):
        return device
    names = [f"cuda:{gpu}" if isinstance(gpu, Integral) else str(gpu) for gpu in device]
    if not names or not all(re.fullmatch(r"cuda:\d+", name) for name in names):
        raise ValueError(f'device must list GPUs, as in [0, 1] or ["cuda:0", "cuda:1"], not {device!r}.')
    return "cuda:" + ",".join(name.removeprefix("cuda:") for name in names)


def is_auto(device: str) -> bool:
    return device == "auto" and (os.environ.get("GPUPCA_DEVICE") or "auto") == "auto"


def choose(device: str, device_id: int | None, repays_gpu: bool) -> Backend:
    """The backend that `device` names, for data that is on the GPU `device_id`, or on the host if that is None."""
    name = (os.environ.get("GPUPCA_DEVICE") or "auto") if device == "auto" else device_name(device)
    if name == "cpu" or (name == "auto" and device_id is None and not repays_gpu):
        return CPU
    if not isinstance(name, str) or not _DEVICE.fullmatch(name):
        setting = "GPUPCA_DEVICE" if device == "auto" else Hint("device", in_python="device")
        choices = '"auto", "cpu", "cuda", "cuda:all" or GPUs like "cuda:1"'
        raise ValueError(Message(setting, f" must be {choices}, not {name!r}."))
    try:
        return _open_listed(name.removeprefix("cuda:"), device_id) if ":" in name else _open(device_id)
    except DeviceError as error:
        if name != "auto" or device_id is not None:
            raise
        if not isinstance(error, cuda.NoGpu):
            warn_of_fallback(str(error))
        return CPU


@cache
def warn_of_fallback(reason: str) -> None:
    """Once for each reason."""
    message = Message(f"gpupca is using the CPU, not the GPU. {reason} ", Hint("device", "cpu"), " skips the GPU.")
    warnings.warn(message, stacklevel=2)


def _open(device_id: int | None) -> Backend:
    gpu = cuda.open_device(device_id)
    if job := _JOB.get():
        job.gpus.add(gpu)
    return gpu


def _open_listed(listed: str, device_id: int | None) -> Backend:
    """Data that is on one of them stays there: copies to the others would take longer than the work."""
    ids = range(cuda.count() or 1) if listed == "all" else map(int, listed.split(","))
    gpus: dict[int | None, Backend] = {index: _open(index) for index in ids}
    first, *others = gpus.values()
    return gpus.get(device_id) or (MultiGpuBackend([first, *others]) if others else first)


def backend_of(device_id: int | None) -> Backend:
    """The backend whose memory an array is in."""
    return CPU if device_id is None else cuda.open_device(device_id)


def describe() -> list[str]:
    """One line for each device, or for why CUDA cannot be used."""
    return [f"cpu: {CPU.n_threads()} threads, {CPU.free_memory() / 1e9:.1f} GB free", *cuda.describe()]


def repays_gpu(kind: JobKind, cpu_seconds: float, n_bytes: float, repeats: float = 1) -> bool:
    """Whether the CPU would take longer over `repeats` such jobs than a GPU takes to start and receive the data."""
    if repeats * cpu_seconds < _LAUNCH_SECONDS:
        return False
    saved = cpu_seconds * _RATED_CORES / CPU.n_threads() - n_bytes / _UPLOAD_RATE
    return saved > _LAUNCH_SECONDS / 2 and repeats * saved > startup_seconds(kind)


def startup_seconds(kind: JobKind) -> float:
    """What a GPU would add to a job of this kind now. It is told without loading CuPy."""
    opened = getattr(sys.modules.get("gpupca.backends.cuda.backend"), "OPENED", {}).values()
    if any(kind in gpu.has_run for gpu in opened):
        return _LAUNCH_SECONDS
    marker = _marker(kind)
    if not (marker and os.access(marker, os.F_OK)):
        return _COMPILE_SECONDS
    return _LOAD_SECONDS if opened else _START_SECONDS


def _marker(kind: JobKind) -> Path | None:
    """An empty file in CuPy's kernel cache, which says that the cache holds such a job's kernels."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY", "0") not in ("", "0"):
        return None
    folder = os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")
    return Path(os.path.expanduser(folder), f"gpupca-{kind}")  # noqa: PTH111 (This one needs no home folder.)


class Job:
    """A context that collects the GPUs chosen inside it. The outermost one gives their idle memory back.

    It does not if the input is CuPy's, whose owner will use the pool again.
    """

    def __init__(self, data: object = None) -> None:
        self.gpus: set[Any] = set()
        is_dense = isinstance(data, getattr(sys.modules.get("cupy"), "ndarray", ()))
        self._keeps_pool = is_dense or type(data).__module__.startswith("cupyx.")

    def __enter__(self) -> "Job":
        self._token = _JOB.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _JOB.reset(self._token)
        if outer := _JOB.get():
            outer.gpus |= self.gpus
        elif not self._keeps_pool:
            for gpu in self.gpus:
                gpu.release_memory()

    def note_compiled(self, kind: JobKind) -> None:
        for gpu in self.gpus:
            if kind not in gpu.has_run and (marker := _marker(kind)):
                with suppress(OSError):  # The cache may be read-only.
                    marker.touch()
            gpu.has_run.add(kind)
