"""What users are handed: the variance table, and arrays, with their dtype and whether there is room for them."""

from dataclasses import dataclass

import numpy as np

from gpupca._types import F32, F64, DType, HostArray
from gpupca.backends.cpu import CPU
from gpupca.errors import BudgetError
from gpupca.model import conventions
from gpupca.model.model import Model

ALWAYS_ROOM = 2**26  # bytes
_MAX_NAMED = 8


def typed(values: HostArray | float, dtype: DType, tol: float, reference: HostArray | None = None) -> HostArray:
    """As `dtype`; but as float64 if float32 would lose more than `tol` of a value, or of its `reference`."""
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        is_narrow = dtype != F64 and conventions.float32_holds(values, tol, reference)
        return values.astype(F32 if is_narrow else F64, copy=False)


def typed_matrix(matrix: HostArray, dtype: DType, tol: float) -> HostArray:
    """The same for a matrix, whose small entries matter only beside the large ones."""
    if dtype != F64:
        dtype = typed(float(max(matrix.max(initial=0.0), -matrix.min(initial=0.0))), dtype, tol).dtype
    return matrix.astype(dtype, copy=False)


def require_square(dim: int, copies: int, hint: str) -> None:
    require_room((dim, dim), 8 * copies, hint)


def require_room(shape: tuple[int, int], bytes_each: int, hint: str) -> None:
    """Refuse at once if a result of this shape cannot be held."""
    needed = bytes_each * shape[0] * shape[1]
    if needed > ALWAYS_ROOM and needed > CPU.free_memory():
        raise BudgetError(
            f"A {shape[0]:,} x {shape[1]:,} result needs {needed / 1e9:,.1f} GB of memory, which is not free. {hint}"
        )


@dataclass(frozen=True, eq=False)
class Importance:
    """One value per component in each array. It prints as a table."""

    deviation: HostArray
    variance: HostArray
    proportion: HostArray
    cumulative: HostArray
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Model, first: int = 0) -> "Importance":
        return cls(model.component_std, model.variances, model.ratios, model.ratios.cumsum(), notes(model, first))

    def rows(self) -> list[tuple[str, float, float, float, float]]:
        """Each component's name and its four values, for Python, the command line and the report."""
        names = [f"PC{index + 1}" for index in range(len(self.variance))]
        return list(zip(names, self.deviation, self.variance, self.proportion, self.cumulative, strict=True))

    def __repr__(self) -> str:
        lines = ["{:<9}{:13.6g}{:13.6g}{:13.4f}{:13.4f}".format(*row) for row in self.rows()]
        return "\n".join(["component    deviation     variance   proportion   cumulative", *lines, *self.notes])


def notes(model: Model, first: int = 0) -> tuple[str, ...]:
    """What a reader of the summary should know. Features without names are counted from `first`."""
    if not model.is_standardised:
        return ()
    std = model.feature_std
    names = model.feature_names
    median = np.median(std[std > 0])
    tiny = np.flatnonzero((std > 0) & (std < conventions.FLOOR * median)).tolist()
    if not tiny:
        return ()
    named = [f"{repr(names[j]) if names else f'feature {j + first}'} ({std[j]:.2g})" for j in tiny[:_MAX_NAMED]]
    more = f" and {len(tiny) - _MAX_NAMED:,} more" * (len(tiny) > _MAX_NAMED)
    return (
        f"Scaled up from a standard deviation far below the median, {median:.2g}: {', '.join(named)}{more}. "
        "The least noise there in a new row will swamp its scores, so drop any that is only rounding.",
    )
