"""CSR whose values and indices are on disk."""

from abc import abstractmethod

import numpy as np

from gpupca._types import Array
from gpupca.sources.base import ROWS, Source
from gpupca.sources.csr import SparseSource
from gpupca.sources.shards import stack

RUN = 2**17  # non-zeros that are read at a time where only some columns are wanted


class StoredCsr(Source):
    on_disk = True
    _pointers: Array

    @abstractmethod
    def _matrix(self, stored: slice, pointers: Array) -> Array:
        """The rows that hold those entries, given their pointers from 0."""

    def indptr(self, axis: int) -> Array | None:
        return self._pointers if axis == ROWS else None

    def read(self, rows: slice, columns: slice) -> Array:
        if columns.stop - columns.start == self.shape[1]:
            return self._read(rows, columns)
        return stack([self._read(run, columns) for run in self._runs(rows)])

    def _runs(self, rows: slice) -> list[slice]:
        pointers = self._pointers[rows.start : rows.stop + 1]
        cuts = np.searchsorted(pointers[:-1], np.arange(pointers[0] + RUN, pointers[-1], RUN)) + rows.start
        ends = sorted({rows.start, *cuts.tolist(), rows.stop})
        return list(map(slice, ends, ends[1:])) or [rows]

    def _read(self, rows: slice, columns: slice) -> Array:
        pointers = self._pointers[rows.start : rows.stop + 1]
        block = self._matrix(slice(int(pointers[0]), int(pointers[-1])), pointers - pointers[0])
        return SparseSource(block).read(slice(0, block.shape[0]), columns)
