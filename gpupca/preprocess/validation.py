"""Find the first NaN or infinity. It takes a pass, so it is done only once a sum has shown that there is one."""

from operator import add

import numpy as np

from gpupca._types import Array, is_sparse
from gpupca.backends.protocol import Backend
from gpupca.errors import BadValue
from gpupca.sources.base import ROWS, BlockReader, Tiles


def refuse_bad_values(reader: BlockReader, allow_nan: bool) -> None:
    by_rows = reader.blocking.axis == ROWS

    def search(backend: Backend, tiles: Tiles) -> list[tuple[int, int, float]]:
        found = []
        for rows, columns, raw in tiles:
            if place := first_bad_value(backend, raw, allow_nan):
                row, column, value = place
                found.append((row + (rows.start or 0), column + (columns.start or 0), value))
                if by_rows:
                    break
        return found

    if found := reader.fold(search, add):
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
