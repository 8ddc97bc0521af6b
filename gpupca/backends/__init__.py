"""The devices, and the choice among them."""

import os
import re
import warnings
from functools import cache
from numbers import Integral
from typing import Any

from gpupca.backends import cuda, jobs
from gpupca.backends.base import Backend
from gpupca.backends.cards import Cards
from gpupca.backends.cpu import CPU
from gpupca.errors import DeviceError

_DEVICE = re.compile(r"auto|cpu|cuda(:all|:\d+(,\d+)*)?")


def device_name(device: Any) -> Any:
    """A list of cards, such as [0, 2] or ["cuda:0", "cuda:2"], as "cuda:0,2". Anything else is left as it is."""
    if not isinstance(device, (list, tuple, range)):
        return device
    cards = [f"cuda:{card}" if isinstance(card, Integral) else str(card) for card in device]
    if not cards or not all(re.fullmatch(r"cuda:\d+", card) for card in cards):
        raise ValueError(f'device must list cards, as in [0, 1] or ["cuda:0", "cuda:1"], not {device!r}.')
    return "cuda:" + ",".join(card[5:] for card in cards)


def is_auto(device: str) -> bool:
    return device == "auto" and (os.environ.get("GPUPCA_DEVICE") or "auto") == "auto"


def choose(device: str, card: int | None, repays_transfer: bool) -> Backend:
    """The backend that `device` names, for data that is on `card`, or on the host if that is None."""
    name, setting = device_name(device), "device"
    if device == "auto":
        name, setting = os.environ.get("GPUPCA_DEVICE") or "auto", "GPUPCA_DEVICE"
    if name == "cpu" or (name == "auto" and card is None and not repays_transfer):
        return CPU
    if not isinstance(name, str) or not _DEVICE.fullmatch(name):
        raise ValueError(f'{setting} must be "auto", "cpu", "cuda", "cuda:all" or cards like "cuda:1", not {name!r}.')
    try:
        return _cards(name[5:], card) if ":" in name else _open(card)
    except DeviceError as error:
        if name != "auto" or card is not None:
            raise
        if not isinstance(error, cuda.NoCard):
            warn_of_fallback(str(error))
        return CPU


@cache
def warn_of_fallback(reason: str) -> None:
    """Once for each reason."""
    warnings.warn(f'gpupca is using the CPU, not the card. {reason} device="cpu" skips the card.', stacklevel=2)


def _open(index: int | None) -> Backend:
    card = cuda.open_device(index)
    jobs.note_chosen(card)
    return card


def _cards(listed: str, card: int | None) -> Backend:
    """Data that is on one of them stays there: copies to the others would take longer than the work."""
    indices = [*range(cuda.count() or 1)] if listed == "all" else [*dict.fromkeys(map(int, listed.split(",")))]
    cards: dict[int | None, Backend] = {index: _open(index) for index in indices}
    return cards.get(card) or (Cards([*cards.values()]) if len(cards) > 1 else cards[indices[0]])


def holding(card: int | None) -> Backend:
    """The backend whose memory an array is in."""
    return CPU if card is None else cuda.open_device(card)


def describe() -> list[str]:
    """One line for each device, or for why CUDA cannot be used."""
    return [f"cpu: {CPU.lanes()} threads, {CPU.free_memory() / 1e9:.1f} GB free", *cuda.describe()]
