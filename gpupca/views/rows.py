"""The prepared matrix in blocks of rows: the side for tall data."""

from collections.abc import Callable
from dataclasses import replace
from itertools import starmap
from operator import add
from typing import Any

import numpy as np

from gpupca.backends.base import Array, Backend, T
from gpupca.sources.dtypes import F64
from gpupca.sources.sparse import dense, transposed
from gpupca.views.base import BlockWork, View
from gpupca.views.frame import Preparer, near_mean, round_shift
from gpupca.views.reader import Tiles, add_each


class RowView(View):
    def fold(self, dtype: np.dtype[Any], work: BlockWork[T], merge: Callable[[T, T], T], for_qr: bool = False) -> T:
        self.frame = frame = replace(self.frame, shift=self._best_shift())
        order = self.order

        def run(backend: Backend, tiles: Tiles) -> tuple[T, Array]:
            preparer, total = Preparer(frame, backend, dtype), backend.xp.zeros(order)

            def prepare(rows: slice, _: slice, raw: Array) -> Array:
                block, sums = preparer.weighted(preparer.dense(raw), preparer.shift, rows)
                total[:] += sums
                return _with_roots_first(preparer, block, rows) if for_qr else block

            return work(backend, starmap(prepare, tiles)), total

        result, sums = self.reader.fold(run, lambda a, b: (merge(a[0], b[0]), a[1] + b[1]))
        self._sums = self.backend.to_host(sums)
        return result

    def _best_shift(self) -> Array:
        source, backend = self.reader.source, self.backend
        if hasattr(self, "moments"):
            return round_shift(np, self.moments.mean, (self.moments.scatter / self.count) ** 0.5, source.dtype)
        if self.frame.shift is not None:
            return self.frame.shift
        pieces = source.sample(min(max(2**16 // self.order, 8), 256, self.reader.cut.size))
        sample = np.concatenate([dense(backend.to_host(piece)) for piece in pieces])
        return near_mean(np, sample, source.dtype)

    def _record_squares(self, squares: Array, dtype: np.dtype[Any]) -> None:
        self._record(self.frame.shift, self._sums, self.backend.to_host(squares), dtype)

    def _measure_dense(self, dtype: np.dtype[Any]) -> None:
        squares = self.fold(dtype, lambda backend, blocks: sum(map(backend.squares, blocks)), add)
        self._record_squares(squares, dtype)

    def finish_scatter(self, products: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        self._record_squares(products.diagonal().copy(), dtype)
        moments, backend = self.moments, self.backend
        excess = backend.asarray(moments.sums / self.count**0.5)
        products -= excess[:, None] * excess
        return moments.finish_scatter(backend, products), backend.asarray(moments.scaled(moments.squares**0.5))

    def excess(self) -> Array:
        return self.backend.asarray(self.moments.scaled(self.moments.sums) / self.count**0.5)

    def finish_root(self, triangle: Array) -> Array:
        self._record_squares((triangle[:, 1:] ** 2).sum(axis=0), F64)
        return self.moments.finish_root(self.backend, triangle[1:, 1:])

    def lift(self, vectors: Array) -> Array:
        moments, put = self.moments, self.backend.asarray
        scaled = vectors if moments.factor is None else vectors * put(moments.factor)[:, None]
        offset = moments.offset + (moments.shift - self._best_shift())
        return self.backend.xp.concatenate([put(-offset[None]) @ scaled, scaled])

    def _scaled(self, vectors: Array) -> Array:
        return vectors if self._factor is None else vectors * self._factor[:, None]

    def apply(self, vectors: Array, dtype: np.dtype[Any]) -> Array:
        frame, scaled = self.lean, self._scaled(vectors)
        at_centre = self._offset @ scaled

        def run(backend: Backend, tiles: Tiles) -> tuple[Array, ...]:
            preparer = Preparer(frame, backend, dtype)
            right, centre = (
                backend.xp.ascontiguousarray(backend.asarray(scaled, dtype)),
                backend.asarray(at_centre, dtype),
            )
            total, mass = backend.xp.zeros(right.shape), backend.xp.zeros(right.shape[1])
            for rows, _, raw in tiles:
                block = preparer.plain(raw)
                scores = backend.matmul(block, right)
                scores -= centre  # Centring here, between the products, keeps the mean from being squared.
                if (weights := preparer.weights(rows)) is not None:
                    scores *= weights[:, None]
                total += backend.matmul(transposed(block), scores)
                mass += scores.sum(axis=0, dtype=F64)
            return total, mass

        total, mass = self.reader.fold(run, add_each)
        total -= self._offset[:, None] * mass
        return self._scaled(total)

    def axes(self, vectors: Array, values: Array, count: int, dtype: np.dtype[Any]) -> Array:
        return padded_rows(self.backend.to_host(vectors).T, count)


def padded_rows(rows: Array, count: int) -> Array:
    padded = np.zeros((count, rows.shape[1]))
    padded[: len(rows)] = rows
    return padded


def _with_roots_first(preparer: Preparer, block: Array, rows: slice) -> Array:
    """QR projects the first column out of the others, and projecting out this one is exact centring."""
    wider = preparer.backend.xp.empty((block.shape[0], block.shape[1] + 1), order="F")
    wider[:, 0] = 1 if (weights := preparer.weights(rows)) is None else weights**0.5
    wider[:, 1:] = block
    return wider
