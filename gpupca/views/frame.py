"""The one place where a stored block is filled, shifted, scaled and weighted."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpupca.backends.base import Array, Backend
from gpupca.sources.base import PerRow
from gpupca.sources.dtypes import F32, F64, is_narrow, is_whole
from gpupca.sources.sparse import dense, is_sparse, with_values

ALL = slice(None)


def storable(xp: Any, mean: Array, stored: np.dtype[Any]) -> Array:
    """A float64 near `mean` that subtracts exactly from stored values close to it."""
    if is_whole(stored):
        return xp.rint(mean)
    return mean.astype(F32).astype(F64) if is_narrow(stored) else mean


def near_mean(xp: Any, sample: Array, stored: np.dtype[Any]) -> Array:
    """A shift from a few rows; exactly the value of a constant column."""
    first = sample[0].astype(F64)
    steps = sample - first
    step = steps.mean(axis=0)
    return round_shift(xp, first + step, ((steps - step) ** 2).mean(axis=0) ** 0.5, stored)


def round_shift(xp: Any, mean: Array, spread: Array, stored: np.dtype[Any]) -> Array:
    """A shift within a small part of `spread` from the mean, chosen so that products round kindly.

    It has few bits, so that the zeros of images and counts add up exactly instead of always rounding the same way.
    And it differs between copies of a column, so that their errors do not add up.
    """
    grid = 2 ** xp.floor(xp.log2(spread / 32))
    rounded = grid * xp.rint(mean / grid + 4 * xp.sin(xp.arange(len(mean))))
    return storable(xp, xp.where(xp.isfinite(rounded), rounded, mean), stored)


@dataclass(frozen=True, eq=False)
class Frame:
    """Host arrays that say how to prepare blocks. None leaves a step out."""

    stored: np.dtype[Any]
    shift: Array | None = None  # per column, from `storable`
    factor: Array | None = None  # per column
    fill: Array | None = None  # per column, for NaN; float32 if its last digits cannot matter
    weights: PerRow | None = None  # float64, or bool where rows are only dropped
    _sent: dict[Any, Array] = field(default_factory=dict, init=False)

    def on(self, backend: Backend, dtype: np.dtype[Any]) -> list[Array]:
        """The shift, factor and fill on a device. They are sent once, however many passes use them."""
        if (key := (backend.name, dtype)) not in self._sent:
            vectors = self.shift, self.factor, self.fill
            self._sent[key] = [None if vector is None else backend.asarray(vector, dtype) for vector in vectors]
        return self._sent[key]


class Preparer:
    """A frame put on one device, making blocks of one float type."""

    def __init__(self, frame: Frame, backend: Backend, dtype: np.dtype[Any]) -> None:
        self.backend, self.dtype = backend, dtype
        narrow = dtype != F64 and is_narrow(frame.stored) and (frame.fill is None or frame.fill.dtype == F32)
        self.exact = F32 if narrow else F64  # holds the stored values, so the shift comes before any rounding
        self.shift, self.factor, self.fill = frame.on(backend, self.exact)
        self._weights = frame.weights and frame.weights.on(backend)
        long = is_whole(frame.stored) and frame.stored.itemsize == 8
        self._long = long and (frame.shift is None or abs(frame.shift).max() > 2**50)

    def weights(self, rows: slice) -> Array | None:
        return None if self._weights is None else self._weights[rows].astype(self.dtype, copy=False)

    def filled(self, raw: Array, columns: slice = ALL) -> Array:
        if self.fill is None:
            return raw
        xp, fill = self.backend.xp, self.fill[columns]
        if not is_sparse(raw):
            return xp.where(xp.isnan(raw), fill, raw)
        raw = raw.tocsr()
        return with_values(raw, xp.where(xp.isnan(raw.data), fill[raw.indices], raw.data))

    def weighted(self, block: Array, shift: Array, rows: slice = ALL) -> tuple[Array, Array]:
        """sqrt(weight) * (block - shift) of a filled, dense block, and its weighted column sums."""
        block, shift = self._within_float64(block, shift)
        if (weights := self.weights(rows)) is None:
            return self.backend.shift_and_sum(block, shift, None, self.dtype)
        block, roots = self.backend.shift(block, shift, None, self.dtype), weights**0.5
        block *= roots[:, None]
        return block, self.backend.matmul(roots[None], block)[0].astype(F64)

    def plain(self, raw: Array, columns: slice = ALL) -> Array:
        """(raw - shift) * factor, unweighted. A sparse block stays sparse, and nothing is copied without need."""
        block = self.filled(raw, columns)
        shift = None if self.shift is None else self.shift[columns]
        factor = None if self.factor is None else self.factor[columns]
        if is_sparse(block):
            return self._plain_sparse(block, shift, factor)
        if shift is None:
            if factor is None and block.dtype == self.dtype:
                return block
            shift = self.backend.xp.zeros(block.shape[1], self.exact)
        return self.backend.shift(*self._within_float64(block, shift), factor, self.dtype)

    def _plain_sparse(self, block: Array, shift: Array | None, factor: Array | None) -> Array:
        """Sparse frames shift only columns that are nearly full, so the block hardly grows."""
        xp = self.backend.xp
        if shift is not None and len(columns := xp.flatnonzero(shift)):
            block, rows = block.tocsr(), block.shape[0]
            pattern = (xp.tile(shift[columns], rows), xp.tile(columns, rows), xp.arange(rows + 1) * len(columns))
            block = with_values(block, block.data.astype(self.exact)) - type(block)(pattern, shape=block.shape)
        if factor is not None:
            block = block.tocsr()
            block = with_values(block, block.data * factor[block.indices])
        return block if block.dtype == self.dtype else with_values(block, block.data.astype(self.dtype))

    def dense(self, raw: Array, columns: slice = ALL) -> Array:
        return dense(self.filled(raw, columns))

    def _within_float64(self, block: Array, shift: Array) -> tuple[Array, Array]:
        """Float64 cannot hold integers such as nanosecond times, so their low bits wait out the shift."""
        if not self._long or not is_whole(block.dtype):
            return block, shift
        low = block & 4095
        return ((block - low) - shift) + low, self.backend.xp.zeros_like(shift)
