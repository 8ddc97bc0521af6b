"""Column means and standard deviations, and the centring and scaling that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpupca._types import F64, Array, DType, is_long, storage_eps
from gpupca.backends.protocol import Backend
from gpupca.errors import PrecisionError
from gpupca.preprocess.steps import Preprocessing

SAFE_SQUARES = 1e200  # Sums of squares between this and its inverse neither overflow nor underflow.
_MAX_TOTAL = 1e300
_TOTAL_MARGIN = 1e24  # above underflow, so that a component 1e-12 of the first is still clear of it
_COLUMN_MARGIN = 1e8  # likewise for one column's sum of squares


@dataclass(frozen=True, eq=False)
class Moments:
    """Weighted sums of (x - shift) and of its square, (..., d). A shift near the mean keeps them free of cancellation.

    Only operators are used on the arrays, so that they may be on any device.
    """

    preprocessing: Preprocessing
    n_samples: Array  # the total weight: a number, or (..., 1)
    shift: Array
    sums: Array
    squares: Array

    @property
    def dof(self) -> float:
        """The degrees of freedom: what a sum of squares is divided by to give a variance."""
        return self.n_samples - self.preprocessing.center

    @property
    def mean(self) -> Array:
        return self.shift + self.sums / self.n_samples

    @property
    def offset(self) -> Array:
        """From the shift to the centre, which is the mean or the origin."""
        return self.sums / self.n_samples if self.preprocessing.center else -self.shift

    @property
    def scatter(self) -> Array:
        """Each column's sum of squares about its mean."""
        return abs(self.squares - self.sums * (self.sums / self.n_samples))

    @property
    def std(self) -> Array:
        return (self.scatter / (self.n_samples - 1)) ** 0.5

    @cached_property
    def factor(self) -> Array | None:
        """What each column is multiplied by: 0 for a constant one that was to have unit variance."""
        scale = self.preprocessing.scale
        if scale is not True:
            return None if scale is False else 1 / scale
        std = self.std
        varies = std > storage_eps(self.preprocessing.storage_dtype) * abs(self.mean)
        return varies / (std + ~varies)

    @cached_property
    def sum_squares(self) -> Array:
        """Of each column once it is centred and scaled."""
        squares = self.scatter if self.preprocessing.center else self.scatter + self.n_samples * self.mean**2
        return self.scaled(self.scaled(squares))

    @property
    def rms(self) -> Array:
        """Each column's root mean square, scaled but not centred."""
        return (self.scaled(self.scaled(self.scatter)) / self.n_samples + self.scaled(self.mean) ** 2) ** 0.5

    def scaled(self, values: Array) -> Array:
        return values if self.factor is None else values * self.factor

    def fitted(self) -> Preprocessing:
        """The preprocessing with its numbers, for a model. A constant column gets the divisor 1."""
        steps = self.preprocessing
        mean = self.mean
        std = self.std
        divisors: Array = None if steps.scale is False else steps.scale
        if steps.scale is True:
            divisors = std * (self.factor != 0) + (self.factor == 0)
        remainder = (self.shift - mean) + self.sums / self.n_samples if is_long(steps.storage_dtype) else None
        return replace(steps, mean=mean, mean_remainder=remainder, std=std, divisors=divisors)

    def finish_scatter(self, backend: Backend, scatter: Array) -> Array:
        """From the scatter matrix about the mean to that of the preprocessed data, in place."""
        if not self.preprocessing.center:
            mean = backend.asarray(self.mean)
            scatter += self.n_samples * mean[:, None] * mean
        if self.factor is not None:
            factor = backend.asarray(self.factor)
            scatter *= factor
            scatter *= factor[:, None]
        return scatter

    def finish_r_factor(self, backend: Backend, r_factor: Array) -> Array:
        """The same for a matrix R whose R.T @ R is that scatter matrix."""
        if not self.preprocessing.center:
            r_factor = backend.xp.concatenate([backend.asarray(self.n_samples**0.5 * self.mean[None]), r_factor])
        return r_factor if self.factor is None else r_factor * backend.asarray(self.factor)

    def check_range(self, dtype: DType, is_chunk: bool = False) -> None:
        """Refuse sums, taken in `dtype`, that overflow or underflow has spoilt.

        What underflows in float64 in one chunk of a stream is negligible, unless it does so in all.
        """
        total = self.sum_squares.sum()
        tiny = self.n_samples * float(np.finfo(dtype).tiny)
        if not total < _MAX_TOTAL or not self.squares.max() < np.inf:
            fault = "too large: their squares overflow"
        elif is_chunk and dtype == F64:
            return
        elif total < _TOTAL_MARGIN * tiny * len(self.sums) and (total or dtype != F64 or self._underflows(tiny)):
            fault = "too small: their squares underflow"
        elif self.factor is not None and self._underflows(tiny):
            fault = "too small in some column: their squares underflow"
        else:
            return
        if dtype != F64:
            raise PrecisionError(f"the values are {fault} in {dtype}")
        raise ValueError(f"The values are {fault} in float64. Multiply the data by a constant that brings it nearer 1.")

    def _underflows(self, tiny: float) -> bool:
        """Whether some column may only look constant: it is not all zero, and its last digit's square underflows."""
        last_digit = abs(self.shift) * storage_eps(self.preprocessing.storage_dtype)
        looks_constant = self.squares < _COLUMN_MARGIN * tiny
        is_tiny = last_digit < (_COLUMN_MARGIN * tiny / self.n_samples) ** 0.5
        is_zero = (self.shift == 0) & (self.sums == 0) & (self.squares == 0)
        return bool((looks_constant & is_tiny & ~is_zero).any())
