"""What a device must offer: `xp`, and the few operations that differ between NumPy and CuPy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from gpupca._types import F32, F64, Array, DType, HostArray, T
from gpupca.backends.sparse import transposed


@dataclass(frozen=True)
class Precision:
    """One arithmetic for the products of blocks."""

    name: str
    dtype: DType  # of the blocks that are multiplied
    error: float = 0.0  # that the self-test showed in one entry of B.T @ B, over the product of its columns' norms
    run: int = 0  # rows in one sum on tensor cores, which truncate as they add; 0 for other arithmetic
    bits: int = 0  # significant bits that values must first be rounded to, if the dtype has more


FLOAT32 = Precision("float32", F32)
FLOAT64 = Precision("float64", F64)


@dataclass(frozen=True)
class Speeds:
    """Nominal rates for the planner. They are never timed, so that a plan repeats."""

    float32: float  # flop/s in a large product
    float64: float
    symmetric: float  # the time of B.T @ B over that of a general product
    sparse: float  # flop/s in a sparse-by-dense product
    memory: float  # bytes/s to shift one block of data that is on the device
    transfer: float  # bytes/s to bring host data to the device
    eigh: float  # order**3 per second, for all pairs

    @property
    def has_fast_float64(self) -> bool:
        return self.float64 > self.float32 / 4


@dataclass(frozen=True)
class Blocks:
    """One pass over a matrix, in blocks of rows or of columns."""

    read: Callable[[slice], Array]  # thread-safe; a block is (rows, columns), in the stored dtype
    spans: Sequence[slice]
    n_threads: int  # the most that memory allows


# Work takes the backend it runs on and some of the blocks, in order and on that backend's device.
# A block must not be changed.
Feed: TypeAlias = Iterator[tuple[slice, Array]]
Work: TypeAlias = Callable[["Backend", Feed], T]


class Sink(Protocol):
    """Where the pieces of an output go. Spans may arrive in any order, from several threads."""

    def __setitem__(self, span: slice, piece: Array, /) -> None: ...


class Preprocessor(Protocol):
    """Takes a stored block, with its span in the matrix, to a (length, dim) block of floats."""

    def for_scatter(self, raw: Array, span: slice) -> tuple[Array, Any]:
        """A new dense block, shifted to near its mean and weighted, and the sums that the moments need of it."""

    def for_product(self, raw: Array, span: slice) -> Array:
        """With no weights. It may be sparse, or the stored block itself."""


@dataclass
class ScatterSum:
    """The sum of some blocks' products with themselves."""

    matrix: Array  # (dim, dim), float64
    precision: Precision
    sample: Any  # an `error_model.summation.RoundingSample`, which measures the sum's error

    def __add__(self, other: "ScatterSum") -> "ScatterSum":
        self.sample.merge(other.sample)
        return ScatterSum(self.matrix + other.matrix, self.precision, self.sample)


class Backend(Protocol):
    """A device. Its methods, and `xp`, are used inside `active()`."""

    name: str  # "cpu" or "cuda:0"
    xp: Any  # NumPy or CuPy
    speeds: Speeds
    block_bytes: int  # the size of block that it works on best
    largest_order: int  # of a matrix that `eigh` and `svd` can take

    def n_threads(self) -> int:
        """How many runs of a fold's work it can keep busy."""

    def active(self) -> AbstractContextManager[object]:
        """Make this the thread's device. Overflow and NaN pass silently: the solvers look for them."""

    def free_memory(self) -> int:
        """Bytes that can be allocated on the device now."""

    def precisions(self, dtype: DType) -> tuple[Precision, ...]:
        """For data stored as `dtype` (32 bits or fewer), cheapest first, ending in FLOAT64."""

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        """The array, dense or sparse and from anywhere, on this device. No copy if it is there already."""

    def to_host(self, array: Array) -> HostArray: ...

    def fold(self, blocks: Blocks, work: Work[T], merge: Callable[[T, T], T]) -> T:
        """Run `work` on consecutive runs of the blocks, none empty, and merge the results in order."""

    def map(self, blocks: Blocks, work: Work[Feed], out: Sink) -> None:
        """Store each (span, piece) that `work` yields. Pieces reach `out` on the host, unless it is an array
        of this device."""

    # These three take a stored block all the way to its result, so that a backend can replace each by one fused kernel.

    def add_scatter(self, total: ScatterSum, raw: Array, span: slice, preprocessor: Preprocessor) -> Any:
        """Add B.T @ B to the total, for the preprocessed block B. Returns the preprocessor's sums."""
        block, sums = preprocessor.for_scatter(raw, span)
        total.sample.before_product(self, block)
        product = self.syrk(block, total.precision)
        total.sample.after_product(self, block, product)
        total.matrix += product
        return sums

    def project(self, raw: Array, span: slice, preprocessor: Preprocessor, vectors: Array) -> Array:
        """B @ vectors."""
        return self.matmul(preprocessor.for_product(raw, span), vectors)

    def add_normal_product(
        self,
        total: Array,
        raw: Array,
        span: slice,
        preprocessor: Preprocessor,
        vectors: Array,
        at_centre: Array | None,
        weights: Array | None,
    ) -> Array:
        """Add B.T @ scores to the total, for `scores = weights * (B @ vectors - at_centre)`, which it returns."""
        block = preprocessor.for_product(raw, span)
        scores = self.matmul(block, vectors)
        if at_centre is not None:
            scores -= at_centre  # Centring here, between the products, keeps the mean from being squared.
        if weights is not None:
            scores *= weights[:, None]
        total += self.matmul(transposed(block), scores)
        return scores

    def shift(self, block: Array, shift: Array, factor: Array | None, dtype: DType) -> Array:
        """A new `(block - shift) * factor` of `dtype`, from a dense block of any real dtype and layout.

        `shift` and `factor` are one value per column, in the float type to do the arithmetic in.
        """

    def shift_and_sum(self, block: Array, shift: Array, dtype: DType) -> tuple[Array, Array]:
        """`shift` with no factor, and the float64 column sums of its result."""

    def squares(self, block: Array) -> Array:
        """Float64 column sums of squares of a dense block, rounded no more than a few dozen terms are."""

    def round(self, block: Array, bits: int, seed: int) -> Array:
        """Round a float32 block in place to `bits` significant bits, stochastically, so that there is no bias.

        With x the values as they were and e their errors, it returns four float64 rows, each with an entry for every
        column: the sum of x * x, the sum of x * e, the variance of that sum, and the sum of e * e.
        """

    def syrk(self, block: Array, precision: Precision) -> Array:
        """A new, full `block.T @ block`, as float32 or float64, from a dense C- or Fortran-ordered block."""

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b` in the full precision of their common float dtype. `a` may be sparse."""

    # These four take finite float64 matrices, leave them unchanged, and raise LinAlgError on failure.

    def eigh(self, matrix: Array, count: int, enough: float = np.inf) -> tuple[Array, Array]:
        """The `count` largest eigenvalues, descending, and their vectors as columns.

        Given a finite `enough`, it returns every eigenvalue, and may leave out the vectors after those whose
        eigenvalues add up to that.
        """

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        """Singular values, descending, and right singular vectors as columns: min(rows, columns) of each."""

    def qr_r(self, matrix: Array) -> Array:
        """R of the QR factorisation, with min(rows, columns) rows."""

    def cholesky(self, matrix: Array) -> Array:
        """The upper triangle R with R.T @ R == matrix."""
