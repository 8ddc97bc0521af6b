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
