"""NVIDIA cards, through CuPy. Importing this package neither needs CuPy nor loads it."""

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
DRIVER = "Check that nvidia-smi lists a card, that CUDA_VISIBLE_DEVICES allows it, and that Docker has --gpus all."
BUSY = "nvidia-smi shows what holds it, and torch.cuda.empty_cache() frees what PyTorch is not using."
_DEVICE_FILES = Path("/dev")


class NoCard(DeviceError):
    """This machine shows no sign of a card, so nothing is wrong with it."""


def open_device(index: int | None) -> "Cuda":
    """That card, or the current one, once it has passed a probe. A probe that fails is not run again."""
    cards = _cards()
    from gpupca.backends.cuda.backend import FAILED, current_card, opened

    with _explained("The CUDA driver failed", DRIVER):
        index = current_card() if index is None else index
    if not 0 <= index < cards:
        names = ", ".join(f"cuda:{i}" for i in range(cards))
        raise DeviceError(f"There is no card cuda:{index}. Choose from: {names}.")
    if index in FAILED:
        raise DeviceError(FAILED[index])
    try:
        return opened(index)
    except MemoryError as error:
        raise DeviceError(f"cuda:{index} has no free memory. {BUSY}") from error
    except Exception as error:  # A broken installation fails with errors of many unrelated classes.
        FAILED[index] = _explanation(f"The CUDA toolkit does not work on cuda:{index}", error, INSTALL)
        raise DeviceError(FAILED[index]) from error


def count() -> int:
    """The number of cards, or 0 if CUDA cannot be used."""
    try:
        open_device(None)
    except DeviceError:
        return 0
    return _cards()


def describe() -> list[str]:
    """A line for each card, or one that says why there is none."""
    try:
        cards = _cards()
    except DeviceError as error:
        return [f"cuda: unavailable. {error}"]
    return [_line(index) for index in range(cards)]


def adopt(tensor: Any) -> Array:
    """A CuPy view of another library's CUDA array, ordered after the work queued on it."""
    return open_device(tensor.__dlpack_device__()[1]).xp.from_dlpack(tensor)


def _line(index: int) -> str:
    try:
        return open_device(index).describe()
    except DeviceError as error:
        return f"cuda:{index}: unavailable. {error}"


def _cards() -> int:
    with _explained("CuPy cannot be imported", INSTALL):
        from gpupca.backends.cuda.backend import card_count, check_version

        check_version()
    with _explained("No NVIDIA card or driver was found", DRIVER):
        cards = card_count()
    if not cards:
        raise NoCard(f"No NVIDIA card was found. {DRIVER}")
    return cards


def _has_card() -> bool:
    """Whether the driver has made a card's device file, and the user has not hidden the cards."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


@contextmanager
def _explained(symptom: str, mend: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A broken installation fails with errors of many unrelated classes.
        raise (DeviceError if _has_card() else NoCard)(_explanation(symptom, error, mend)) from error


def _explanation(symptom: str, error: Exception, mend: str) -> str:
    return f"{symptom} ({' '.join(str(error).split())}). {mend}"
