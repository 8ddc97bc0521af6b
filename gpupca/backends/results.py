"""Carry a fold's partial result from one device to another."""

import copy
from collections.abc import Callable
from typing import Any

from gpupca._types import Array


def moved(result: Any, move: Callable[[Array], Array]) -> Any:
    """The same tuples, lists and small objects, with `move` applied to each array in them."""
    if isinstance(result, (tuple, list)):
        return type(result)(moved(part, move) for part in result)
    if hasattr(result, "dtype") and hasattr(result, "shape"):
        return move(result)
    if hasattr(result, "__dict__"):
        result = copy.copy(result)
        vars(result).update({name: moved(part, move) for name, part in vars(result).items()})
    return result
