"""The failures that are not plain bad input, which raises ValueError."""

import importlib
from types import ModuleType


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
        self.value, self.row, self.column = value, row, column

    def __str__(self) -> str:
        place = f"at row {self.row}, column {self.column} (counting from 0)"
        if self.value != self.value:
            return f'Input contains NaN {place}. Fill it, or fit with missing="mean" or missing="drop".'
        return f"Input contains infinity {place}. Correct the value or remove the row."


class BudgetError(MemoryError):
    """The job cannot be done within the memory that it is allowed."""


class SlowConvergence(PrecisionError):
    """The iteration ran out of passes or of room, which finer arithmetic would not mend."""


class TooManyComponents(SlowConvergence):
    """A variance fraction needs more components than the iteration can find."""
