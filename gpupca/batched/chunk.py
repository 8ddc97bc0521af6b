"""Some members on one device, preprocessed in float64, as many at a time as fit in cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpupca._types import Array, fits_float32, is_integer
from gpupca.backends.stacks import Stacks
from gpupca.preprocess.moments import SAFE_SQUARES, Moments
from gpupca.preprocess.steps import Preprocessing


@dataclass(frozen=True, eq=False)
class Chunk:
    stacks: Stacks
    raw: Array  # (members, n, d), as stored
    weights: Array | None  # (members, n, 1)
    preprocessing: Preprocessing
    step: int  # members that are preprocessed at once
    chosen: Array | None = None  # those of `raw` that count, if not all

    def __len__(self) -> int:
        return len(self.raw if self.chosen is None else self.chosen)

    @property
    def is_tall(self) -> bool:
        return self.raw.shape[1] >= self.raw.shape[2]

    def only(self, members: Array) -> "Chunk":
        return self if len(members) == len(self) else replace(self, chosen=members)

    def scatter(self) -> tuple[Array, Moments, Array]:
        """Each member's number of rows that have weight, its moments, and its scatter matrix on the shorter side."""

        def of_span(span: slice) -> tuple[Array, ...]:
            block, n_rows, n_samples, mean, squares = self._preprocessed(span)
            products = self.stacks.syrk(block if self.is_tall else block.mT)
            if squares is None:
                squares = products.diagonal(0, 1, 2) if self.is_tall else self.stacks.squares(block)
                squares = self._in_range(squares, block)
            return n_rows, n_samples, mean, squares, products

        n_rows, n_samples, mean, squares, products = self._joined(of_span)
        return n_rows, Moments(self.preprocessing, n_samples, mean, 0.0, squares), products

    def map(self, work: Callable[[slice, Array], tuple[Array, ...]]) -> list[Array]:
        """Join what `work` makes of each span of members and their preprocessed matrices."""
        return self._joined(lambda span: work(span, self._preprocessed(span)[0]))

    def _joined(self, work: Callable[[slice], tuple[Array, ...]]) -> list[Array]:
        results = [work(slice(start, start + self.step)) for start in range(0, len(self), self.step)]
        return [self.stacks.join(list(parts)) for parts in zip(*results, strict=True)]

    def _preprocessed(self, span: slice) -> tuple[Array, ...]:
        """The matrices; their rows, total weight and mean; and their sums of squares, unless the matrices show them."""
        stacks = self.stacks
        xp = stacks.xp
        steps = self.preprocessing
        block, weights = self._filled(span if self.chosen is None else self.chosen[span])
        n_rows = xp.full((len(block), 1), float(block.shape[1])) if weights is None else stacks.sums(xp.sign(weights))
        n_samples = n_rows if weights is None else stacks.sums(weights)
        mean = self._centre(block, weights, n_samples)
        roots = None if weights is None else xp.sqrt(weights)
        if roots is not None:
            block *= roots
        if steps.center and steps.scale is False:
            return block, n_rows, n_samples, mean, None
        squares = self._in_range(stacks.squares(block), block)
        if not steps.center:
            block += mean[:, None] if roots is None else mean[:, None] * roots
        if (factor := Moments(steps, n_samples, mean, 0.0, squares).factor) is not None:
            block *= factor[..., None, :]
        return block, n_rows, n_samples, mean, squares

    def _filled(self, members: Array) -> tuple[Array, Array | None]:
        """A copy with no missing values, and the weights once rows are dropped. A row of no weight may hold NaN."""
        stacks = self.stacks
        xp = stacks.xp
        missing = self.preprocessing.missing
        block = stacks.widen(self.raw[members])
        weights = None if self.weights is None else stacks.widen(self.weights[members])
        may_fill = not is_integer(self.preprocessing.storage_dtype) and (weights is not None or missing != "raise")
        if not may_fill or xp.isfinite(block.sum()):
            return block, weights
        if weights is not None:
            block[weights[..., 0] == 0] = 0
        if missing == "raise":
            return block, weights
        absent = xp.isnan(block)
        block[absent] = 0
        if missing == "drop":
            return block, ~absent.any(axis=2, keepdims=True) * (1.0 if weights is None else weights)
        # The mean is taken from one of the column's own values, so that a constant's is exact.
        heaviest = (~absent if weights is None else ~absent * weights).argmax(axis=1)
        origin = xp.take_along_axis(block, heaviest[:, None], axis=1)
        present = stacks.sums(1.0 - absent, weights)
        offset = stacks.sums(~absent * (block - origin), weights) / (present + (present == 0))
        block += absent * (origin + offset[:, None])
        return block, weights

    def _centre(self, block: Array, weights: Array | None, n_samples: Array) -> Array:
        """In place. Where float64 sums would round, one of the rows comes off first: a constant column gives zeros."""
        origin = 0.0
        steps = self.preprocessing
        if weights is not None or not fits_float32(steps.storage_dtype) or steps.missing == "mean":
            heaviest = 0 if weights is None else weights[..., 0].argmax(axis=1)
            origin = block[self.stacks.xp.arange(len(block)), heaviest]
            block -= origin[:, None]
        offset = self.stacks.sums(block, weights) / n_samples
        block -= offset[:, None]
        return offset + origin

    def _in_range(self, squares: Array, block: Array) -> Array:
        """NaN for columns whose squares float64 cannot hold. An individual fit tells whether those matter."""
        if fits_float32(self.preprocessing.storage_dtype) and self.weights is None:
            return squares
        underflows = squares < 1 / SAFE_SQUARES
        if underflows.any():
            underflows &= block.any(axis=1)
        return self.stacks.xp.where(underflows | (squares > SAFE_SQUARES), np.nan, squares)
