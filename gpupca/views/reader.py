"""Passes over a source, counted, with each block's place in the matrix."""

from collections.abc import Callable, Iterator
from operator import add
from typing import Any

import numpy as np

from gpupca.backends.base import Array, Backend, Feed, T
from gpupca.errors import BadValue
from gpupca.sources.base import ROWS, Cut, Source
from gpupca.sources.sparse import is_sparse
from gpupca.views.frame import ALL

Tiles = Iterator[tuple[slice, slice, Array]]  # rows, columns, stored block


def add_each(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(add, first, second))


class Reader:
    def __init__(self, source: Source, backend: Backend, cut: Cut) -> None:
        self.source, self.backend, self.cut = source, backend, cut
        self.passes = 0

    def fold(self, work: Callable[[Backend, Tiles], T], merge: Callable[[T, T], T]) -> T:
        by_rows = self.cut.axis == ROWS

        def run(backend: Backend, feed: Feed) -> T:
            return work(backend, ((span, ALL, raw) if by_rows else (ALL, span, raw) for span, raw in feed))

        self.passes += 1
        return self.source.fold(self.backend, self.cut, run, merge)

    def refuse_bad_values(self, allow_nan: bool) -> None:
        """Raise for the first non-finite value, if there is one. Called only once a sum has shown one."""
        by_rows = self.cut.axis == ROWS

        def search(backend: Backend, tiles: Tiles) -> list[tuple[int, int, float]]:
            found = []
            for rows, columns, raw in tiles:
                if place := first_bad_value(backend, raw, allow_nan):
                    found.append((place[0] + (rows.start or 0), place[1] + (columns.start or 0), place[2]))
                    if by_rows:
                        break
            return found

        if found := self.fold(search, add):
            row, column, value = min(found)
            raise BadValue(value, row, column)


def first_bad_value(backend: Backend, block: Array, allow_nan: bool) -> tuple[int, int, float] | None:
    """Its row, column and value."""
    xp = backend.xp
    entries = block.tocoo() if is_sparse(block) else None
    values = block if entries is None else entries.data
    bad = xp.isinf(values) if allow_nan else ~xp.isfinite(values)
    if not bad.size or not bad.max():  # CuPy would first compile `any`, for seconds.
        return None
    rows, columns = xp.nonzero(bad) if entries is None else (entries.row[bad], entries.col[bad])
    first = np.lexsort((backend.to_host(columns), backend.to_host(rows)))[0]
    return int(rows[first]), int(columns[first]), float(values[bad][first])
