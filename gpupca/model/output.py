"""The arrays that users are handed: their dtype, and whether there is room for them."""

import numpy as np

from gpupca._types import F32, F64, Array, DType
from gpupca.backends.cpu import CPU
from gpupca.errors import BudgetError
from gpupca.model import conventions

ALWAYS_ROOM = 2**26  # bytes


def typed(values: Array, dtype: DType, tol: float, yardstick: Array | None = None) -> Array:
    """As `dtype`; but as float64 if float32 would lose more than `tol` of a value, or of its `yardstick`."""
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        return values.astype(
            F32 if dtype != F64 and conventions.float32_holds(values, tol, yardstick) else F64, copy=False
        )


def typed_matrix(matrix: Array, dtype: DType, tol: float) -> Array:
    """The same for a matrix, whose small entries matter only beside the large ones."""
    if dtype != F64:
        dtype = typed(float(max(matrix.max(initial=0.0), -matrix.min(initial=0.0))), dtype, tol).dtype
    return matrix.astype(dtype, copy=False)


def require_square(order: int, copies: int, mend: str) -> None:
    require_room((order, order), 8 * copies, mend)


def require_room(shape: tuple[int, int], bytes_each: int, mend: str) -> None:
    """Refuse at once if a result of this shape cannot be held."""
    needed = bytes_each * shape[0] * shape[1]
    if needed > ALWAYS_ROOM and needed > CPU.free_memory():
        raise BudgetError(
            f"A {shape[0]:,} x {shape[1]:,} result needs {needed / 1e9:,.1f} GB of memory, which is not free. {mend}"
        )
