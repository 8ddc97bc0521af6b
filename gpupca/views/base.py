"""What a solver may ask of the prepared matrix A.

A view shows A from one side: as itself, in blocks of rows, or transposed, in blocks of columns. A solver finds
that matrix's right singular vectors without knowing which. Blocks are only shifted to near the mean; the rest of
the centring is linear, so it is applied to the small result, in float64.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.backends.base import Array, Backend, T
from gpupca.sources.dtypes import F32, F64
from gpupca.views.frame import Frame
from gpupca.views.moments import Moments, Recipe
from gpupca.views.reader import Reader
from gpupca.views.survey import MILD_MEAN, sparse_sums

BlockWork = Callable[[Backend, Iterator[Array]], T]


class View(ABC):
    moments: Moments  # from the latest pass that took them

    def __init__(self, reader: Reader, recipe: Recipe, frame: Frame, count: float) -> None:
        self.reader, self.recipe, self.frame, self.count = reader, recipe, frame, count
        self.backend = reader.backend
        self.length = reader.source.shape[reader.cut.axis]
        self.order = reader.source.shape[1 - reader.cut.axis]

    @abstractmethod
    def fold(self, dtype: np.dtype[Any], work: BlockWork[T], merge: Callable[[T, T], T], for_qr: bool = False) -> T:
        """Run `work` on dense blocks of `order` columns, taking the moments on the way."""

    @abstractmethod
    def finish_scatter(self, products: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        """From the blocks' summed cross-products to A.T @ A, in place; and the norms of the columns multiplied."""

    def excess(self) -> Array:
        """The vector whose outer product `finish_scatter` took from the products, as it bears on A's vectors."""
        return self.backend.xp.zeros(self.order)

    @abstractmethod
    def finish_root(self, triangle: Array) -> Array:
        """From the QR triangle of the blocks to a matrix with A's singular values and right vectors."""

    @abstractmethod
    def lift(self, vectors: Array) -> Array:
        """The matrix that takes the next fold's blocks `for_qr` to their rows of A @ vectors."""

    @abstractmethod
    def apply(self, vectors: Array, dtype: np.dtype[Any]) -> Array:
        """A.T @ A @ vectors in one pass, after `measure`. Sparse blocks stay sparse."""

    @abstractmethod
    def axes(self, vectors: Array, values: Array, count: int, dtype: np.dtype[Any]) -> Array:
        """A host array of `count` rows that begins with the principal axes of these singular pairs."""

    @abstractmethod
    def _measure_dense(self, dtype: np.dtype[Any]) -> None: ...

    def measure(self, dtype: np.dtype[Any]) -> None:
        """Take the moments alone, and make ready for repeated products."""
        if self.reader.source.nonzeros is None:
            self._measure_dense(dtype)
        else:
            self._record(*sparse_sums(self.reader, self.frame, self.count), dtype)
        self.lean, offset, self.norm = self.lean_frame()
        self._offset = self.backend.asarray(offset)
        self._factor = None if self.moments.factor is None else self.backend.asarray(self.moments.factor)

    def _record(self, shift: Array, sums: Array, squares: Array, dtype: np.dtype[Any]) -> None:
        moments = Moments(self.recipe, self.count, shift, sums, squares)
        if not squares.max() < np.inf:
            self.reader.refuse_bad_values(allow_nan=self.frame.fill is not None)
        moments.check_range(F64 if dtype == F64 else F32)
        self.moments = moments

    def lean_frame(self) -> tuple[Frame, Array, float]:
        """For repeated products: a frame that shifts only if it must, the offset from its shift to the centre,
        and the Frobenius norm of what is then multiplied."""
        moments = self.moments
        energy = moments.energy.sum()
        shift = moments.shift
        if self.reader.source.nonzeros is not None:
            shift = shift * (self.count * moments.scaled(shift) ** 2 > MILD_MEAN * moments.energy)
        if self.count * (moments.scaled(moments.offset + moments.shift) ** 2).sum() <= MILD_MEAN * energy:
            shift = np.zeros_like(shift)
        offset = moments.offset + (moments.shift - shift)
        norm = (energy + self.count * (moments.scaled(offset) ** 2).sum()) ** 0.5
        return replace(self.frame, shift=shift if shift.any() else None), offset, norm
