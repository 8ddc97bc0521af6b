"""Column means and deviations, and the centring and scaling that follow from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpupca.backends.base import Array, Backend
from gpupca.errors import PrecisionError
from gpupca.sources.dtypes import F64, rounding


@dataclass(frozen=True, eq=False)
class Recipe:
    """What is to be done to the columns."""

    dtype: np.dtype[Any]  # as stored
    center: bool = True
    scale: bool | Array = False  # True for unit variance, or one divisor per column
    partial: bool = False  # whether these are only some of the rows, which may be negligible beside the rest


@dataclass(frozen=True, eq=False)
class Moments:
    """Weighted sums of (x - shift) and of its square. A shift near the mean keeps them free of cancellation.

    Only operators are used on the arrays, so that they may be on any device.
    """

    recipe: Recipe
    count: float  # the total weight
    shift: Array
    sums: Array
    squares: Array

    @property
    def freedom(self) -> float:
        """What a sum of squares is divided by to give a variance."""
        return self.count - self.recipe.center

    @property
    def mean(self) -> Array:
        return self.shift + self.sums / self.count

    @property
    def offset(self) -> Array:
        """From the shift to the point that the axes pass through."""
        return self.sums / self.count if self.recipe.center else -self.shift

    @property
    def scatter(self) -> Array:
        """Each column's sum of squares about its mean."""
        return abs(self.squares - self.sums * (self.sums / self.count))

    @property
    def deviation(self) -> Array:
        return (self.scatter / (self.count - 1)) ** 0.5

    @cached_property
    def factor(self) -> Array | None:
        """What each column is multiplied by: 0 for a constant one that was to have unit variance."""
        scale = self.recipe.scale
        if scale is not True:
            return None if scale is False else 1 / scale
        deviation = self.deviation
        varies = deviation > rounding(self.recipe.dtype) * abs(self.mean)
        return varies / (deviation + ~varies)

    @cached_property
    def energy(self) -> Array:
        """Each column's sum of squares once it is centred and scaled."""
        energy = self.scatter if self.recipe.center else self.scatter + self.count * self.mean**2
        return self.scaled(self.scaled(energy))

    @property
    def magnitude(self) -> Array:
        """Each column's root mean square, scaled but not centred."""
        return (self.scaled(self.scaled(self.scatter)) / self.count + self.scaled(self.mean) ** 2) ** 0.5

    def scaled(self, values: Array) -> Array:
        return values if self.factor is None else values * self.factor

    def finish_scatter(self, backend: Backend, scatter: Array) -> Array:
        """From the scatter about the mean to that of the prepared matrix, in place."""
        if not self.recipe.center:
            mean = backend.asarray(self.mean)
            scatter += self.count * mean[:, None] * mean
        if self.factor is not None:
            factor = backend.asarray(self.factor)
            scatter *= factor
            scatter *= factor[:, None]
        return scatter

    def finish_root(self, backend: Backend, root: Array) -> Array:
        """The same for a matrix R whose R.T @ R is that scatter."""
        if not self.recipe.center:
            root = backend.xp.concatenate([backend.asarray(self.count**0.5 * self.mean[None]), root])
        return root if self.factor is None else root * backend.asarray(self.factor)

    def check_range(self, dtype: np.dtype[Any]) -> None:
        """Refuse sums, taken in `dtype`, that overflow or underflow has spoilt."""
        total = self.energy.sum()
        tiny = self.count * float(np.finfo(dtype).tiny)
        if not total < 1e300 or not self.squares.max() < np.inf:
            fault = "too large: their squares overflow"
        elif self.recipe.partial and dtype == F64:
            return
        elif total < 1e24 * tiny * len(self.sums) and (total or dtype != F64 or self._has_faint_column(tiny)):
            fault = "too small: their squares underflow"
        elif self.factor is not None and self._has_faint_column(tiny):
            fault = "too small in some column: their squares underflow"
        else:
            return
        if dtype != F64:
            raise PrecisionError(f"the values are {fault} in {dtype}")
        raise ValueError(f"The values are {fault} in float64. Multiply the data by a constant that brings it nearer 1.")

    def _has_faint_column(self, tiny: float) -> bool:
        """A column that looks constant is so if it is all zero, or too large for its steps to underflow."""
        faint = (self.squares < 1e8 * tiny) & (
            abs(self.shift) * rounding(self.recipe.dtype) < 1e4 * (tiny / self.count) ** 0.5
        )
        return bool((faint & ((self.shift != 0) | (self.sums != 0) | (self.squares != 0))).any())
