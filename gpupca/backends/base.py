"""What a device must offer: `xp`, and the few operations that differ between NumPy and CuPy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = Any  # NumPy's or CuPy's; blocks may also be SciPy's or CuPy's sparse matrices.
T = TypeVar("T")


@dataclass(frozen=True)
class Rung:
    """One arithmetic for cross-products."""

    name: str
    dtype: np.dtype[Any]  # of the blocks that are multiplied
    error: float = 0.0  # that the self-test showed in one entry of B.T @ B, as a share of its columns' norms
    run: int = 0  # the most rows in one sum, where that matters: tensor cores truncate as they add
    bits: int = 0  # significant bits that values must first be rounded to, if the dtype has more


FLOAT32 = Rung("float32", np.dtype(np.float32))
FLOAT64 = Rung("float64", np.dtype(np.float64))


@dataclass(frozen=True)
class Speeds:
    """Nominal rates for the planner. They are never timed, so that a plan repeats."""

    float32: float  # flop/s in a large product
    float64: float
    symmetric: float  # share of a general product's flops that B.T @ B takes
    sparse: float  # flop/s in a sparse-by-dense product
    memory: float  # bytes/s to shift one block of data that is on the device
    transfer: float  # bytes/s to bring host data to the device
    eigh: float  # order**3 per second, all pairs

    @property
    def has_fast_float64(self) -> bool:
        return self.float64 > self.float32 / 4


@dataclass(frozen=True)
class Blocks:
    """One pass over a matrix, cut along one axis."""

    read: Callable[[slice], Array]  # thread-safe; a block is (rows, columns), in the stored dtype
    spans: Sequence[slice]
    lanes: int  # the most runs of `work` that memory allows at once


# Work takes the backend it runs on and some of the blocks, in order and on that backend's device.
# A block is valid until the next is drawn, and must not be changed.
Feed: TypeAlias = Iterator[tuple[slice, Array]]
Work: TypeAlias = Callable[["Backend", Feed], T]


class Sink(Protocol):
    """Where the pieces of an output go. Spans may arrive in any order, from several threads."""

    def __setitem__(self, span: slice, piece: Array, /) -> None: ...


class Backend(Protocol):
    """A device. Its methods, and `xp`, are used inside `active()`."""

    name: str  # "cpu" or "cuda:0"
    xp: Any
    speeds: Speeds
    block_bytes: int  # the size of block that it works on best
    largest_order: int  # of a matrix that `eigh` and `svd` can take

    def lanes(self) -> int:
        """How many runs of a fold's work it can keep busy."""

    def active(self) -> AbstractContextManager[object]:
        """Make this the thread's device. Overflow and NaN pass silently: the solvers look for them."""

    def free_memory(self) -> int:
        """Bytes that can be allocated on the device now."""

    def rungs(self, dtype: np.dtype[Any]) -> tuple[Rung, ...]:
        """Arithmetic for data stored as `dtype` (32 bits or fewer), cheapest first, ending in FLOAT64."""

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        """The array, dense or sparse and from anywhere, on this device. No copy if it is there already."""

    def to_host(self, array: Array) -> np.ndarray[Any, Any]: ...

    def fold(self, blocks: Blocks, work: Work[T], merge: Callable[[T, T], T]) -> T:
        """Run `work` on consecutive runs of the blocks, none empty, and merge the results in order."""

    def map(self, blocks: Blocks, work: Work[Feed], out: Sink) -> None:
        """Store each (span, piece) that `work` yields. Pieces reach `out` on the host, unless it is an array
        of this device."""

    def shift(self, block: Array, shift: Array, factor: Array | None, dtype: np.dtype[Any]) -> Array:
        """A new `(block - shift) * factor` of `dtype`, from a dense block of any real dtype and layout.

        `shift` and `factor` are one value per column, in the float type to do the arithmetic in.
        """

    def shift_and_sum(
        self, block: Array, shift: Array, factor: Array | None, dtype: np.dtype[Any]
    ) -> tuple[Array, Array]:
        """`shift`, and the float64 column sums of its result."""

    def squares(self, block: Array) -> Array:
        """Float64 column sums of squares of a dense block, rounded no more than a few dozen terms are."""

    def round(self, block: Array, bits: int, seed: int) -> Array:
        """Round a float32 block in place to `bits` significant bits, up or down at random so that there is no bias.

        With x the values as they were and e their errors, it returns four float64 rows, each with an entry for every
        column: the sum of x * x, the sum of x * e, the variance of that sum, and the sum of e * e.
        Only a backend that offers a rung with `bits` is asked.
        """

    def cross(self, block: Array, rung: Rung) -> Array:
        """A new, full `block.T @ block`, as float32 or float64, from a dense C- or Fortran-ordered block."""

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b` in the full precision of their common float dtype. `a` may be sparse."""

    # These four take finite float64 matrices, leave them unchanged, and raise LinAlgError on failure.

    def eigh(self, matrix: Array, count: int, enough: float = np.inf) -> tuple[Array, Array]:
        """The `count` largest eigenvalues, falling, and their vectors as columns.

        Given `enough`, it may leave out the vectors after those whose eigenvalues add up to that, and may give every
        eigenvalue.
        """

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        """Singular values, falling, and right singular vectors as columns: min(rows, columns) of each."""

    def triangle(self, matrix: Array) -> Array:
        """R of the QR factorisation, with min(rows, columns) rows."""

    def cholesky(self, matrix: Array) -> Array:
        """The upper triangle R with R.T @ R == matrix."""
