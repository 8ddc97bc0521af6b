"""NVIDIA GPUs, through CuPy. Importing this package neither needs CuPy nor loads it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpupca._types import Array
from gpupca.errors import DeviceError

if TYPE_CHECKING:
    from gpupca.backends.cuda.backend import Cuda

INSTALL = (
    'In the gpupca checkout, run: pip install ".[cuda12]", or ".[cuda13]" to match a PyTorch built for CUDA 13, '
    "which needs compute capability 7.5 or later. Keep only one CuPy package installed."
)
DRIVER = "Check that nvidia-smi lists a GPU, that CUDA_VISIBLE_DEVICES allows it, and that Docker has --gpus all."
BUSY = "nvidia-smi shows what holds it, and torch.cuda.empty_cache() frees what PyTorch is not using."
_DEVICE_FILES = Path("/dev")


class NoGpu(DeviceError):
    """This machine shows no sign of a GPU, so nothing is wrong with it."""


def open_device(device_id: int | None) -> "Cuda":
    """That GPU, or the current one, once it has passed a probe. A probe that fails is not run again."""
    n_gpus = _gpu_count()
    from gpupca.backends.cuda.backend import FAILED, opened, runtime

    with _explained("The CUDA driver failed", DRIVER):
        device_id = runtime.getDevice() if device_id is None else device_id
    if not 0 <= device_id < n_gpus:
        names = ", ".join(f"cuda:{i}" for i in range(n_gpus))
        raise DeviceError(f"There is no GPU cuda:{device_id}. Choose from: {names}.")
    if device_id in FAILED:
        raise DeviceError(FAILED[device_id])
    try:
        return opened(device_id)
    except MemoryError as error:
        raise DeviceError(f"cuda:{device_id} has no free memory. {BUSY}") from error
    except Exception as error:  # A broken installation fails with errors of many unrelated classes.
        FAILED[device_id] = _explanation(f"The CUDA toolkit does not work on cuda:{device_id}", error, INSTALL)
        raise DeviceError(FAILED[device_id]) from error


def count() -> int:
    """The number of GPUs, or 0 if CUDA cannot be used."""
    try:
        open_device(None)
    except DeviceError:
        return 0
    return _gpu_count()


def describe() -> list[str]:
    """A line for each GPU, or one that says why there is none."""
    try:
        return [_line(device_id) for device_id in range(_gpu_count())]
    except DeviceError as error:
        return [f"cuda: unavailable. {error}"]


def adopt(tensor: Any) -> Array:
    """A CuPy view of another library's CUDA array, ordered after the work queued on it."""
    return open_device(tensor.__dlpack_device__()[1]).xp.from_dlpack(tensor)


def _line(device_id: int) -> str:
    try:
        return open_device(device_id).describe()
    except DeviceError as error:
        return f"cuda:{device_id}: unavailable. {error}"


def _gpu_count() -> int:
    with _explained("CuPy cannot be imported", INSTALL):
        from gpupca.backends.cuda.backend import check_version, runtime

        check_version()
    with _explained("No NVIDIA GPU or driver was found", DRIVER):
        n_gpus = runtime.getDeviceCount()
    if not n_gpus:
        raise NoGpu(f"No NVIDIA GPU was found. {DRIVER}")
    return n_gpus


def _has_gpu() -> bool:
    """Whether the driver has made a GPU's device file, and the user has not hidden the GPUs."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


@contextmanager
def _explained(symptom: str, hint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A broken installation fails with errors of many unrelated classes.
        raise (DeviceError if _has_gpu() else NoGpu)(_explanation(symptom, error, hint)) from error


def _explanation(symptom: str, error: Exception, hint: str) -> str:
    return f"{symptom} ({' '.join(str(error).split())}). {hint}"
