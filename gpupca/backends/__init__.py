"""The devices, and the choice among them."""

import os
import re

from gpupca.backends import cuda
from gpupca.backends.base import Backend
from gpupca.backends.cpu import CPU
from gpupca.errors import DeviceError

_DEVICE = re.compile(r"auto|cpu|cuda(:\d+)?")


def choose(device: str, card: int | None, repays_transfer: bool) -> Backend:
    """The backend that `device` names, for data that is on `card`, or on the host if that is None."""
    name, setting = device, "device"
    if device == "auto":
        name, setting = os.environ.get("GPUPCA_DEVICE") or "auto", "GPUPCA_DEVICE"
    if name == "cpu" or (name == "auto" and card is None and not repays_transfer):
        return CPU
    if not isinstance(name, str) or not _DEVICE.fullmatch(name):
        raise ValueError(f'{setting} must be "auto", "cpu", "cuda" or a card such as "cuda:1", not {name!r}.')
    try:
        return cuda.open_device(int(name[5:]) if ":" in name else card)
    except DeviceError:
        if name == "auto":
            return CPU
        raise


def holding(card: int | None) -> Backend:
    """The backend whose memory an array is in."""
    return CPU if card is None else cuda.open_device(card)


def describe() -> list[str]:
    """One line for each device, or for why CUDA cannot be used."""
    return [f"cpu: {CPU.lanes()} threads, {CPU.free_memory() / 1e9:.1f} GB free", *cuda.describe()]
