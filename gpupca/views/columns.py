"""The prepared matrix transposed, in blocks of columns: the side for wide data."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import starmap
from operator import add
from typing import Any

import numpy as np

from gpupca.backends.base import Array, Backend, Feed, T
from gpupca.sources.dtypes import F64
from gpupca.sources.sparse import transposed
from gpupca.views.base import BlockWork, View
from gpupca.views.frame import Frame, Preparer, near_mean
from gpupca.views.moments import Moments, Recipe
from gpupca.views.reader import Tiles


class ColumnView(View):
    def fold(self, dtype: np.dtype[Any], work: BlockWork[T], merge: Callable[[T, T], T], for_qr: bool = False) -> T:
        frame, recipe, count = self.frame, self.recipe, self.count

        def run(backend: Backend, tiles: Tiles) -> tuple[T, list[Array]]:
            preparer, notes = Preparer(frame, backend, dtype), []

            def prepare(_: slice, columns: slice, raw: Array) -> Array:
                block, moments = _prepare(preparer, frame, recipe, count, preparer.dense(raw, columns), columns)
                notes.append(backend.xp.stack([moments.shift, moments.sums, moments.squares]))
                return block.T

            return work(backend, starmap(prepare, tiles)), notes

        result, notes = self.reader.fold(run, lambda a, b: (merge(a[0], b[0]), a[1] + b[1]))
        shift, sums, squares = np.concatenate([self.backend.to_host(note) for note in notes], axis=1)
        self._record(shift, sums, squares, dtype)
        return result

    def _measure_dense(self, dtype: np.dtype[Any]) -> None:
        self.fold(dtype, lambda _, blocks: len(deque(blocks, maxlen=0)), add)

    def _unit(self) -> Array:
        """The direction in which a column's mean lies."""
        return self._weigh(self.backend.xp.full((self.order, 1), self.count**-0.5))[:, 0]

    def _centre(self, matrix: Array) -> Array:
        """Project the direction of the mean out of each column, in place."""
        if self.recipe.center:
            unit = self._unit()
            matrix -= unit[:, None] * (unit @ matrix)
        return matrix

    def _weigh(self, matrix: Array) -> Array:
        weights = self.frame.weights
        return matrix if weights is None else matrix * self.backend.asarray(weights.values, F64)[:, None] ** 0.5

    def finish_scatter(self, products: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        norms = products.diagonal() ** 0.5
        if self.recipe.center:
            unit = self._unit()
            pull = products @ unit
            pull -= unit * (unit @ pull / 2)
            products -= self.backend.xp.stack([unit, pull], axis=1) @ self.backend.xp.stack([pull, unit])
        return products, norms

    def finish_root(self, triangle: Array) -> Array:
        return self._centre(triangle.T).T

    def lift(self, vectors: Array) -> Array:
        return self._centre(vectors.copy())

    def apply(self, vectors: Array, dtype: np.dtype[Any]) -> Array:
        frame, factor = self.lean, self._factor
        left = self._weigh(self._centre(vectors.copy()))

        def run(backend: Backend, tiles: Tiles) -> Array:
            preparer, right = Preparer(frame, backend, dtype), backend.asarray(left, dtype)
            twice = None if factor is None else backend.asarray(factor**2, dtype)
            total = backend.xp.zeros(right.shape)
            for _, columns, raw in tiles:
                block = preparer.plain(raw, columns)
                loadings = backend.matmul(transposed(block), right)
                if twice is not None:
                    loadings *= twice[columns, None]
                total += backend.matmul(block, loadings)
            return total

        return self._centre(self._weigh(self.reader.fold(run, add)))

    def axes(self, vectors: Array, values: Array, count: int, dtype: np.dtype[Any]) -> Array:
        """A.T @ u / s, in one more pass."""
        frame, factor, reader = self.lean_frame()[0], self.moments.factor, self.reader
        left = self._weigh(self._centre(vectors / self.backend.asarray(values)))
        products = dtype if reader.source.nonzeros is None else F64  # A sparse product is one long sum.

        def run(backend: Backend, feed: Feed) -> Feed:
            preparer, right = Preparer(frame, backend, products), backend.asarray(left, products)
            factors = None if factor is None else backend.asarray(factor, products)
            for columns, raw in feed:
                piece = backend.matmul(transposed(preparer.plain(raw, columns)), right)
                yield columns, piece if factors is None else piece * factors[columns, None]

        axes = np.zeros((count, self.length), dtype)
        if len(values):
            reader.passes += 1
            reader.source.map(self.backend, reader.cut, run, axes[: len(values)].T)
        return axes


def _prepare(
    preparer: Preparer, frame: Frame, recipe: Recipe, count: float, stored: Array, columns: slice
) -> tuple[Array, Moments]:
    """A block holds every row of its columns, so it can be measured and scaled on the spot."""
    backend = preparer.backend
    if preparer.shift is None:
        shift = near_mean(backend.xp, stored[:: (len(stored) // 16) | 1], frame.stored).astype(preparer.exact)
    else:
        shift = preparer.shift[columns]
    block, sums = preparer.weighted(stored, shift)
    if not isinstance(recipe.scale, bool):
        recipe = replace(recipe, scale=backend.asarray(recipe.scale[columns]))
    moments = Moments(recipe, count, shift.astype(F64), sums, backend.squares(block))
    if not recipe.center:
        block, _ = preparer.weighted(stored, backend.xp.zeros_like(shift))
    if moments.factor is not None:
        block *= moments.factor.astype(block.dtype)
    return block, moments
