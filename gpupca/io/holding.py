"""How much of a scan's files is held in memory."""

import warnings
from collections.abc import Sequence

from gpupca.io.matrices import stored_bytes
from gpupca.io.table import ArrayTable, Table
from gpupca.sources.base import ROWS, Source
from gpupca.sources.csr import SparseSource
from gpupca.sources.spill import Spool

HELD_BYTES = 2**21  # of all the shards that are loaded whole
SPARSE_BYTES = 2**26  # Up to this size, a sparse matrix on disk is worth loading for an iteration's many passes.


class Shelf:
    """Shards that their library loads whole go to one temporary file, so that one is in memory at a time."""

    def __init__(self) -> None:
        self.held = 0
        self.spool: Spool | None = None

    def take(self, table: Table) -> None:
        if not isinstance(table, ArrayTable) or not isinstance(table.values, Source) or table.values.on_disk:
            return
        self.held += stored_bytes(table.values)
        if self.held > HELD_BYTES:
            self.spool = self.spool or Spool()
            table.values = self.spool.keep(table.values.block(ROWS, slice(0, table.count())))


def suit_budget(tables: Sequence[Table], memory: float) -> None:
    """Warn of what cannot be read within it, and load sparse matrices that take little of it."""
    largest = max(tables, key=lambda table: table.chunk_bytes)
    if largest.chunk_bytes > memory:
        warnings.warn(
            f"{largest.path} can be read only {largest.chunk_bytes / 1e6:,.1f} MB at a time, which is more than the "
            f"{memory / 1e6:,.1f} MB allowed. To stay within that, save it as HDF5 or Zarr in smaller chunks.",
            stacklevel=2,
        )
    sparse = [
        (table, values)
        for table in tables
        if isinstance(table, ArrayTable) and isinstance(values := table.values, Source)
        if values.on_disk and values.nonzeros is not None
    ]
    if sum(stored_bytes(values) for _, values in sparse) <= min(SPARSE_BYTES, memory / 16):
        for table, values in sparse:
            with table.stamp.checking():
                table.values = SparseSource(values.block(ROWS, slice(0, table.count())))
