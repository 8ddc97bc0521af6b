"""How much of the variance each component holds."""

from dataclasses import dataclass

import numpy as np

from gpupca._types import Array
from gpupca.model import conventions
from gpupca.model.model import Model

_MOST_NAMED = 8


@dataclass(frozen=True, eq=False)
class Importance:
    """One value per component in each array. It prints as a table."""

    deviation: Array
    variance: Array
    proportion: Array
    cumulative: Array
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Model) -> "Importance":
        return cls(model.component_std, model.variances, model.ratios, model.ratios.cumsum(), notes(model))

    def __repr__(self) -> str:
        columns = {name: values for name, values in vars(self).items() if name != "notes"}
        lines = ["component" + "".join(f"{name:>13}" for name in columns)]
        for index, row in enumerate(zip(*columns.values(), strict=True), 1):
            lines.append("{:<9}{:13.6g}{:13.6g}{:13.4f}{:13.4f}".format(f"PC{index}", *row))
        return "\n".join([*lines, *self.notes])


def notes(model: Model, first: int = 0) -> tuple[str, ...]:
    """What a reader of the summary should know. Features without names are counted from `first`."""
    if not model.is_standardised:
        return ()
    spread, names = model.feature_std, model.feature_names
    usual = np.median(spread[spread > 0])
    tiny = np.flatnonzero((spread > 0) & (spread < conventions.FLOOR * usual)).tolist()
    if not tiny:
        return ()
    named = [f"{repr(names[j]) if names else f'feature {j + first}'} ({spread[j]:.2g})" for j in tiny[:_MOST_NAMED]]
    more = f" and {len(tiny) - _MOST_NAMED:,} more" * (len(tiny) > _MOST_NAMED)
    return (
        f"Scaled up from a deviation far below the median, {usual:.2g}: {', '.join(named)}{more}. "
        "The least noise there in a new row will swamp its scores, so drop any that is only rounding.",
    )
