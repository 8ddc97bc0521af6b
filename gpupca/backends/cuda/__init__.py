"""NVIDIA cards, through CuPy. Importing this package neither needs CuPy nor loads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpupca.backends.base import Array
from gpupca.errors import DeviceError

if TYPE_CHECKING:
    from gpupca.backends.cuda.backend import Cuda

INSTALL = (
    'In the gpupca checkout, run: pip install ".[cuda12]" (or ".[cuda13]" if nvidia-smi shows CUDA 13). '
    "Keep only one CuPy package installed."
)
DRIVER = "Check that nvidia-smi lists a card, that CUDA_VISIBLE_DEVICES allows it, and that Docker has --gpus all."


def open_device(index: int | None) -> "Cuda":
    """That card, or the current one, once it has passed a probe."""
    cards = _cards()
    from gpupca.backends.cuda.backend import current_card, opened

    with _explained("The CUDA driver failed", DRIVER):
        index = current_card() if index is None else index
    if not 0 <= index < cards:
        names = ", ".join(f"cuda:{i}" for i in range(cards))
        raise DeviceError(f"There is no card cuda:{index}. Choose from: {names}.")
    with _explained(f"The CUDA toolkit does not work on cuda:{index}", INSTALL):
        try:
            return opened(index)
        except MemoryError as error:
            raise DeviceError(f"cuda:{index} has no free memory. nvidia-smi shows what holds it.") from error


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
        from gpupca.backends.cuda.backend import card_count
    with _explained("No NVIDIA card or driver was found", DRIVER):
        cards = card_count()
    if not cards:
        raise DeviceError(f"No NVIDIA card was found. {DRIVER}")
    return cards


@contextmanager
def _explained(symptom: str, mend: str) -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:  # A broken installation fails with errors of many unrelated classes.
        raise DeviceError(f"{symptom} ({' '.join(str(error).split())}). {mend}") from error
