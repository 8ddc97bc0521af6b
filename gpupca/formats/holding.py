"""What a scan holds in memory: a few megabytes, or one file that its library loads whole."""

from collections.abc import Iterable

from gpupca.backends.base import Array
from gpupca.formats.table import ArrayTable, Table
from gpupca.formats.views import LITTLE, Matrix, chunks_of
from gpupca.sources.array import ArraySource
from gpupca.sources.base import ROWS, Source
from gpupca.sources.shards import Shards, stack
from gpupca.sources.spool import Spool

HELD_VALUES = 2**18  # over all the files
UNPACKED_BYTES = 2**26  # A compressed matrix of up to this size is worth the random access that unpacking gives.


class Holder:
    """It moves the rest to one temporary file."""

    def __init__(self, several: bool) -> None:
        self.several = several
        self.held = 0
        self.spool: Spool | None = None

    def take(self, table: Table) -> None:
        if not isinstance(table, ArrayTable):
            return
        values, size = table.values, table.count() * table.width
        if isinstance(values, Source):
            if values.on_disk or not self.several:
                return
            size = size if values.nonzeros is None else values.nonzeros
        elif size * next(chunks_of(values, 1)).itemsize > UNPACKED_BYTES:
            return
        if self.held + size <= HELD_VALUES:
            self.held += size
            table.values = values if isinstance(values, Source) else ArraySource(stack(list(values)))
        else:
            self.spool = self.spool or Spool()
            table.values = Shards([self.spool.keep(piece) for piece in table.stamp.each(_pieces(values))])


def _pieces(values: Matrix) -> Iterable[Array]:
    """What is in memory already can go in one piece."""
    return [values.block(ROWS, slice(0, values.shape[0]))] if isinstance(values, Source) else chunks_of(values, LITTLE)
