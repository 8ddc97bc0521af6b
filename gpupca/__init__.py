"""PCA that is right by default, at the speed of the hardware, on any shape of data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpupca import _pickles
from gpupca.errors import BadValue, BudgetError, DeviceError, PrecisionError

if TYPE_CHECKING:
    from gpupca import datasets as datasets
    from gpupca import matlab as matlab
    from gpupca import plot as plot
    from gpupca.batched import BatchedPCA
    from gpupca.estimators import PCA, IncrementalPCA
    from gpupca.files import PathLike
    from gpupca.io import scan

__version__ = "0.1.0"
__all__ = [
    "PCA",
    "BadValue",
    "BatchedPCA",
    "BudgetError",
    "DeviceError",
    "IncrementalPCA",
    "PrecisionError",
    "load",
    "scan",
]

# Loaded on first use: scikit-learn alone takes a second.
_LAZY_NAMES = {"PCA": "estimators", "IncrementalPCA": "estimators", "BatchedPCA": "batched", "scan": "io"}
_LAZY_MODULES = ("datasets", "matlab", "plot")

_pickles.install()


def load(path: "PathLike") -> "PCA | BatchedPCA":
    """The PCA, IncrementalPCA or BatchedPCA in a file from `save` or `gpupca fit -o`."""
    from gpupca.model.file import holds_batch

    return import_module("gpupca.batched" if holds_batch(path) else "gpupca.estimators").load(path)


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return import_module(f"gpupca.{name}")
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module 'gpupca' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"gpupca.{_LAZY_NAMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_MODULES]
