"""Everything that is done to a value before it is multiplied.

`Preprocessing` says what is to be done, and after a fit, with which numbers. A model keeps it for new rows.
`BlockSteps` is the part that must be done to each block, and `BlockPreprocessor` does that on a device. Centring and
scaling are linear, so a fit only shifts its blocks to near the mean, and applies the rest to the small result.

A step that is not linear, such as a logarithm, belongs in `BlockPreprocessor.values`: see docs/architecture.md.
"""

from dataclasses import dataclass, field
from typing import Any

from gpupca._types import F32, F64, Array, DType, HostArray, Missing, fits_float32, is_integer, is_long, is_sparse
from gpupca.backends.protocol import Backend
from gpupca.backends.sparse import with_values
from gpupca.sources.base import ALL, RowValues
from gpupca.sources.csr import dense

SMALL_MEAN = 25  # variances; a mean whose square is within them can stay in the data, and come off the products
_SHIFT_GRID = 32  # steps in a standard deviation
_LOW_BITS = 4095  # of a 64-bit integer; float64 holds the rest exactly
_SAFE_SHIFT = 2**50  # Integers near a smaller shift are exact in float64.


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The steps, in the order in which they run. The arrays are (d,), or (members, d) in a batch; a fit sets them."""

    storage_dtype: DType
    missing: Missing = "raise"
    center: bool = True
    scale: bool | HostArray = False  # True for unit variance, or one divisor per feature
    mean: Array = None  # whether or not it is subtracted
    mean_remainder: Array = None  # what float64 cannot hold of the mean of 64-bit integers
    std: Array = None  # before scaling
    divisors: Array = None  # None without scaling

    def for_new_rows(self, dtype: DType, sparse: bool, columns: slice = ALL) -> tuple["BlockSteps", HostArray]:
        """The steps for blocks of these columns, and the scaled offset from their shift to the centre."""
        mean = self.mean[..., columns]
        centre = mean * self.center
        # A shift would fill a sparse column, so only one whose mean shows it to be nearly full gets one.
        is_shifted = centre**2 > SMALL_MEAN * self.std[columns] ** 2 if sparse else True
        shift = representable_shift(centre * is_shifted, dtype)
        offset = centre - shift
        if self.center and self.mean_remainder is not None:
            offset += self.mean_remainder[columns]
        factor = None if self.divisors is None else 1 / self.divisors[..., columns]
        fill = mean if self.missing == "mean" and not is_integer(dtype) else None
        steps = BlockSteps(dtype, shift if shift.any() else None, factor, fill)
        return steps, offset if factor is None else offset * factor


@dataclass(frozen=True, eq=False)
class BlockSteps:
    """Host arrays, with an entry for each column unless said otherwise. None leaves a step out."""

    storage_dtype: DType  # It chooses the arithmetic in which the shift is exact.
    shift: HostArray | None = None  # from `representable_shift`
    factor: HostArray | None = None
    fill: HostArray | None = None  # for NaN; float32 if its last digits cannot matter
    weights: RowValues | None = None  # of the rows: float64, or bool where rows are only dropped
    _sent: dict[tuple[str, DType], list[Array]] = field(default_factory=dict, init=False)

    def on(self, backend: Backend, dtype: DType) -> list[Array]:
        """The shift, factor and fill on a device. They are sent once, however many passes use them."""
        key = backend.name, dtype
        if key not in self._sent:
            vectors = self.shift, self.factor, self.fill
            self._sent[key] = [None if vector is None else backend.asarray(vector, dtype) for vector in vectors]
        return self._sent[key]


class BlockPreprocessor:
    """Runs the steps on one device, and gives blocks of `dtype`. `rows` and `columns` place a block in the matrix."""

    def __init__(self, steps: BlockSteps, backend: Backend, dtype: DType) -> None:
        self.backend = backend
        self.dtype = dtype
        narrow = dtype != F64 and fits_float32(steps.storage_dtype) and (steps.fill is None or steps.fill.dtype == F32)
        self.exact_dtype = F32 if narrow else F64  # It holds the stored values, so the shift precedes any rounding.
        self.shift, self.factor, self.fill = steps.on(backend, self.exact_dtype)
        self._weights = steps.weights and steps.weights.on(backend)
        self._splits_integers = is_long(steps.storage_dtype) and (
            steps.shift is None or abs(steps.shift).max() > _SAFE_SHIFT
        )

    def values(self, raw: Array, columns: slice = ALL) -> Array:
        """The block after the steps that precede centring. A sparse block stays sparse."""
        if self.fill is None:
            return raw
        xp = self.backend.xp
        fill = self.fill[..., columns]
        if not is_sparse(raw):
            return xp.where(xp.isnan(raw), fill[..., None, :], raw)
        raw = raw.tocsr()
        return with_values(raw, xp.where(xp.isnan(raw.data), fill[raw.indices], raw.data))

    def dense_values(self, raw: Array, columns: slice = ALL) -> Array:
        block = self.values(raw, columns)
        return dense(block) if is_sparse(block) else block

    def weights(self, rows: slice) -> Array | None:
        return None if self._weights is None else self._weights[rows].astype(self.dtype, copy=False)

    def for_scatter(self, raw: Array, span: slice) -> tuple[Array, Any]:
        """For some rows: a new, dense `sqrt(weight) * (values - shift)`, and its weighted column sums."""
        return self.weighted(self.dense_values(raw), self.shift, span)

    def for_product(self, raw: Array, span: slice) -> Array:
        """For some rows: `unweighted`."""
        return self.unweighted(raw)

    def weighted(self, values: Array, shift: Array, rows: slice = ALL) -> tuple[Array, Array]:
        values, shift = self._within_float64(values, shift)
        weights = self.weights(rows)
        if weights is None:
            return self.backend.shift_and_sum(values, shift, self.dtype)
        roots = weights**0.5
        block = self.backend.shift(values, shift, None, self.dtype)
        block *= roots[:, None]
        return block, self.backend.matmul(roots[None], block)[0].astype(F64)

    def unweighted(self, raw: Array, columns: slice = ALL) -> Array:
        """`(values - shift) * factor`. A sparse block stays sparse, and nothing is copied without need."""
        block = self.values(raw, columns)
        shift = None if self.shift is None else self.shift[..., columns]
        factor = None if self.factor is None else self.factor[..., columns]
        if is_sparse(block):
            return self._unweighted_sparse(block, shift, factor)
        if shift is None:
            if factor is None and block.dtype == self.dtype:
                return block
            shift = self.backend.xp.zeros(block.shape[-1], self.exact_dtype)
        return self.backend.shift(*self._within_float64(block, shift), factor, self.dtype)

    def _unweighted_sparse(self, block: Array, shift: Array | None, factor: Array | None) -> Array:
        """Only columns that are nearly full have a shift, so the block hardly grows."""
        xp = self.backend.xp
        if shift is not None and len(columns := xp.flatnonzero(shift)):
            block = block.tocsr()
            n = block.shape[0]
            shifts = xp.tile(shift[columns], n), xp.tile(columns, n), xp.arange(n + 1) * len(columns)
            block = with_values(block, block.data.astype(self.exact_dtype)) - type(block)(shifts, shape=block.shape)
        if factor is not None:
            block = block.tocsr()
            block = with_values(block, block.data * factor[block.indices])
        return block if block.dtype == self.dtype else with_values(block, block.data.astype(self.dtype))

    def _within_float64(self, block: Array, shift: Array) -> tuple[Array, Array]:
        """Float64 cannot hold integers such as nanosecond times, so their low bits are added after the shift."""
        if not self._splits_integers or not is_integer(block.dtype):
            return block, shift
        low = block & _LOW_BITS
        return ((block - low) - shift[..., None, :]) + low, self.backend.xp.zeros_like(shift)


def representable_shift(mean: Array, storage_dtype: DType) -> Array:
    """A float64 near `mean` that subtracts exactly from stored values close to it."""
    if is_integer(storage_dtype):
        return mean.round()
    return mean.astype(F32).astype(F64) if fits_float32(storage_dtype) else mean


def shift_from_sample(xp: Any, sample: Array, storage_dtype: DType) -> Array:
    """A shift from a few rows. That of a constant column is exactly its value."""
    first = sample[0].astype(F64)
    differences = sample - first
    offset = differences.mean(axis=0)
    std = ((differences - offset) ** 2).mean(axis=0) ** 0.5
    return shift_near(xp, first + offset, std, storage_dtype)


def shift_near(xp: Any, mean: Array, std: Array, storage_dtype: DType) -> Array:
    """A shift within an eighth of `std` from the mean, chosen so that the products' errors do not add up.

    It has few bits, so that the zeros of images and counts add exactly instead of always rounding the same way.
    And it is dithered, so that copies of a column get different shifts and round differently.
    """
    grid = 2 ** xp.floor(xp.log2(std / _SHIFT_GRID))
    dither = 4 * xp.sin(xp.arange(len(mean)))
    rounded = grid * xp.rint(mean / grid + dither)
    return representable_shift(xp.where(xp.isfinite(rounded), rounded, mean), storage_dtype)
