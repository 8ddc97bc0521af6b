"""The arrays that users are handed: their dtype, and whether there is room for a square one."""

from typing import Any

import numpy as np

from gpupca.backends.base import Array
from gpupca.backends.cpu import CPU
from gpupca.errors import BudgetError
from gpupca.model import rules
from gpupca.sources.dtypes import F32, F64


def typed(values: Array, dtype: np.dtype[Any], tol: float, yardstick: Array | None = None) -> Array:
    """As `dtype`; but as float64 if float32 would lose more than `tol` of a value, or of its `yardstick`."""
    values = np.asarray(values)
    if dtype == F64 or not rules.float32_suffices(1, 1, tol):
        return values.astype(F64, copy=False)
    with np.errstate(all="ignore"):
        narrow = values.astype(F32, copy=False)
    if yardstick is None:
        held = abs(narrow - values) <= 2.0**-23 * abs(values)
    else:
        held = (2.0**-24 * abs(values) <= tol * yardstick) | (narrow == values)
    return narrow if held.all() else values


def typed_matrix(matrix: Array, dtype: np.dtype[Any], tol: float) -> Array:
    """The same for a matrix, whose small entries matter only beside the large ones."""
    if dtype != F64:
        dtype = typed(float(max(matrix.max(initial=0.0), -matrix.min(initial=0.0))), dtype, tol).dtype
    return matrix.astype(dtype, copy=False)


def require_square(order: int, copies: int, mend: str) -> None:
    """Refuse at once if that many float64 matrices of this order cannot be held."""
    needed = 8 * copies * order**2
    if needed > 2**26 and needed > CPU.free_memory():
        raise BudgetError(
            f"A {order:,} x {order:,} result needs {needed / 1e9:,.1f} GB of memory, which is not free. {mend}"
        )
