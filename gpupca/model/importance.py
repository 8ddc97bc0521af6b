"""How much of the variance each component holds."""

from dataclasses import dataclass

from gpupca.backends.base import Array
from gpupca.model.result import Model


@dataclass(frozen=True, eq=False)
class Importance:
    """One value per component in each field. It prints as a table."""

    deviation: Array
    variance: Array
    proportion: Array
    cumulative: Array

    @classmethod
    def of(cls, model: Model) -> "Importance":
        return cls(model.deviations, model.variances, model.ratios, model.ratios.cumsum())

    def __repr__(self) -> str:
        lines = ["component" + "".join(f"{name:>13}" for name in vars(self))]
        for index, row in enumerate(zip(*vars(self).values(), strict=True), 1):
            lines.append("{:<9}{:13.6g}{:13.6g}{:13.4f}{:13.4f}".format(f"PC{index}", *row))
        return "\n".join(lines)
