"""Some members on one device: filled, centred, scaled and weighted in float64, a cacheful at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpupca._types import Array, fits_float32, is_integer
from gpupca.backends.stacks import Stacks
from gpupca.preprocess.moments import Moments
from gpupca.preprocess.steps import Preprocessing

_SMALLEST, _LARGEST = 1e-200, 1e200  # sums of squares that are safe from underflow and overflow


class Measures(NamedTuple):
    """What one reading of the members gives."""

    rows: Array  # (members, 1), that have any weight
    count: Array  # (members, 1), the total weight
    mean: Array  # (members, d)
    squares: Array  # (members, d), about the mean; NaN where float64 could not take them
    products: Array  # (members, order, order), of the prepared matrix, on its shorter side

    def moments(self, preprocessing: Preprocessing) -> Moments:
        return Moments(preprocessing, self.count, self.mean, 0.0, self.squares)


@dataclass(frozen=True, eq=False)
class Chunk:
    stacks: Stacks
    raw: Array  # (members, n, d), as stored
    weights: Array | None  # (members, n, 1)
    preprocessing: Preprocessing
    missing: str
    step: int  # members that are prepared at once
    chosen: Array | None = None  # those of `raw` that count, if not all

    def __len__(self) -> int:
        return len(self.raw if self.chosen is None else self.chosen)

    @property
    def tall(self) -> bool:
        return self.raw.shape[1] >= self.raw.shape[2]

    def only(self, members: Array) -> "Chunk":
        return self if len(members) == len(self) else replace(self, chosen=members)

    def measure(self) -> Measures:
        stacks, plain = self.stacks, self.preprocessing.center and self.preprocessing.scale is False

        def measure_piece(span: slice) -> tuple[Array, ...]:
            block, rows, count, mean, squares = self._prepared(span)
            products = stacks.syrk(block if self.tall else block.mT)
            if plain:
                squares = products.diagonal(0, 1, 2) if self.tall else stacks.squares(block)
                squares = self._trusted(squares, block)
            return rows, count, mean, squares, products

        return Measures(*self._joined(measure_piece))

    def each(self, work: Callable[[slice, Array], tuple[Array, ...]]) -> list[Array]:
        """Join what `work` makes of each piece, given its place and its prepared matrices."""
        return self._joined(lambda span: work(span, self._prepared(span)[0]))

    def _joined(self, work: Callable[[slice], tuple[Array, ...]]) -> list[Array]:
        results = [work(slice(at, at + self.step)) for at in range(0, len(self), self.step)]
        return [self.stacks.join(list(parts)) for parts in zip(*results, strict=True)]

    def _prepared(self, span: slice) -> tuple[Array, ...]:
        """The matrices; their rows, count and mean; and their squares, if scaling or uncentring has changed them."""
        stacks, xp, preprocessing = self.stacks, self.stacks.xp, self.preprocessing
        block, weights = self._filled(span if self.chosen is None else self.chosen[span])
        if weights is None:
            rows = count = xp.full((len(block), 1), float(block.shape[1]))
        else:
            rows, count = stacks.sums(xp.sign(weights)), stacks.sums(weights)
        mean = self._centre(block, weights, count)
        roots = None if weights is None else xp.sqrt(weights)
        if roots is not None:
            block *= roots
        if preprocessing.center and preprocessing.scale is False:
            return block, rows, count, mean, None
        squares = self._trusted(stacks.squares(block), block)
        if not preprocessing.center:
            block += mean[:, None] if roots is None else mean[:, None] * roots
        if (factor := Moments(preprocessing, count, mean, 0.0, squares).factor) is not None:
            block *= factor[..., None, :]
        return block, rows, count, mean, squares

    def _filled(self, members: Array) -> tuple[Array, Array | None]:
        """A copy with no gaps, and the weights once rows are dropped. A row of no weight may hold anything."""
        stacks, xp = self.stacks, self.stacks.xp
        block = stacks.widen(self.raw[members])
        weights = None if self.weights is None else stacks.widen(self.weights[members])
        if is_integer(self.preprocessing.storage_dtype) or (weights is None and self.missing == "raise"):
            return block, weights
        if xp.isfinite(block.sum()):
            return block, weights
        if weights is not None:
            block[weights[..., 0] == 0] = 0
        if self.missing == "raise":
            return block, weights
        gaps = xp.isnan(block)
        block[gaps] = 0
        if self.missing == "drop":
            return block, ~gaps.any(axis=2, keepdims=True) * (1.0 if weights is None else weights)
        # The mean is taken from one of the column's own values, so that a constant's is exact.
        heaviest = (~gaps if weights is None else ~gaps * weights).argmax(axis=1)
        origin = xp.take_along_axis(block, heaviest[:, None], axis=1)
        present = stacks.sums(1.0 - gaps, weights)
        step = stacks.sums(~gaps * (block - origin), weights) / (present + (present == 0))
        block += gaps * (origin + step[:, None])
        return block, weights

    def _centre(self, block: Array, weights: Array | None, count: Array) -> Array:
        """In place. Where float64 sums would round, one of the rows comes off first: a constant column gives zeros."""
        first = 0.0
        if weights is not None or not fits_float32(self.preprocessing.storage_dtype) or self.missing == "mean":
            heaviest = 0 if weights is None else weights[..., 0].argmax(axis=1)
            first = block[self.stacks.xp.arange(len(block)), heaviest]
            block -= first[:, None]
        step = self.stacks.sums(block, weights) / count
        block -= step[:, None]
        return step + first

    def _trusted(self, squares: Array, block: Array) -> Array:
        """NaN for columns beyond the range of float64's squares. The engine tells those that matter from the rest."""
        xp = self.stacks.xp
        if fits_float32(self.preprocessing.storage_dtype) and self.weights is None:
            return squares
        faint = squares < _SMALLEST
        if faint.any():
            faint &= block.any(axis=1)
        return xp.where(faint | (squares > _LARGEST), np.nan, squares)
