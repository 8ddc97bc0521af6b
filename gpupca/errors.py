"""The package's errors, and messages that name a setting. Plain bad input raises ValueError."""

import importlib
import math
from types import ModuleType
from typing import NamedTuple, Self


class Hint(NamedTuple):
    """A setting that a message names. Python shows `skip=7`, and the command line `--skip 7`."""

    keyword: str
    value: object = None  # None names the setting alone
    in_python: str = ""  # other words for Python, where `keyword=value` does not fit the sentence

    def __str__(self) -> str:
        if self.in_python:
            return self.in_python
        if isinstance(self.value, str):
            return f'{self.keyword}="{self.value}"'
        return f"{self.keyword}={'' if self.value is None else self.value}"


class Message(str):
    """Text for any error or warning, in Python's words. It keeps its parts, so that hints can be shown as flags."""

    parts: tuple[str | Hint, ...]

    def __new__(cls, *parts: str | Hint) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = tuple(each for part in parts for each in (part.parts if isinstance(part, Message) else [part]))
        return message

    def __str__(self) -> str:
        return self  # so that str(error) keeps the parts


_FILL = Hint("missing", "mean")
_DROP = Hint("missing", "drop")


class PrecisionError(ArithmeticError):
    """No arithmetic at hand can keep the accuracy promise."""


class DeviceError(RuntimeError):
    """The device that was asked for cannot be used."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {module}, which is not installed. In the gpupca checkout, run: pip install ".[{extra}]"'
        ) from error


class BadValue(ValueError):
    """A NaN or an infinity, with its place counted from 0."""

    def __init__(self, value: float, row: int, column: int) -> None:
        super().__init__(value, row, column)
        self.value = value
        self.row = row
        self.column = column

    def __str__(self) -> str:
        place = f"at row {self.row}, column {self.column} (counting from 0)"
        if math.isnan(self.value):
            return Message(f"Input contains NaN {place}. Fill it, or fit with ", _FILL, " or ", _DROP, ".")
        return f"Input contains infinity {place}. Correct the value or remove the row."


class BudgetError(MemoryError):
    """The job cannot be done within the memory that it is allowed."""


class SlowConvergence(PrecisionError):
    """The iteration ran out of passes or of room, which finer arithmetic would not fix."""


class TooManyComponents(SlowConvergence):
    """A variance fraction needs more components than the iteration can find."""
