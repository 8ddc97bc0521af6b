"""SciPy's and CuPy's sparse matrices."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from gpupca._types import Array, check_real, is_integer, is_long, is_sparse
from gpupca.backends.sparse import compressed
from gpupca.sources.base import COLUMNS, ROWS, Source
from gpupca.sources.dense import check_matrix
from gpupca.sources.integers import EXACT, check_digits


def dense(block: Array) -> Array:
    if not is_sparse(block):
        return block
    if isinstance(block.data, np.ndarray):
        return block.toarray()
    from gpupca.backends.cuda import sparse

    return sparse.dense(block)


def with_values(block: Array, values: Array) -> Array:
    """The same pattern with other values. `astype` would sort the caller's indices in place."""
    return _like(block, values, block.indices, block.indptr, block.shape)


def summed(block: Array) -> Array:
    """Without duplicate entries, which must be added before they are squared."""
    if not block.has_canonical_format:
        block = block.copy()
        block.sum_duplicates()
    return block


def _like(matrix: Array, values: Array, indices: Array, pointers: Array, shape: tuple[int, int]) -> Array:
    """A matrix of the same kind, from some or all of its rows or columns."""
    if isinstance(values, np.ndarray):
        return compressed(type(matrix), values, indices, pointers, shape)
    if not matrix.has_canonical_format:  # CuPy's products would sort the shared arrays in place.
        return type(matrix)((values, indices, pointers), shape=shape, copy=True)
    part = compressed(type(matrix), values, indices, pointers, shape)
    part.has_canonical_format = True
    return part


def _at_home(matrix: Any, device: int | None) -> Any:
    """Slicing or converting a CuPy matrix runs kernels, which need its own card to be current."""
    return nullcontext() if device is None else matrix.data.device


def _check_digits(matrix: Any) -> None:
    """Sparse arithmetic is in floats."""
    if max(int(matrix.data.max(initial=0)), -int(matrix.data.min(initial=0))) > EXACT:
        entries = matrix.tocoo()
        for column in np.unique(entries.col[abs(entries.data) > EXACT]):
            check_digits(matrix[:, [column]].toarray(), str(column))


class SparseSource(Source):
    def __init__(self, matrix: Any, device: int | None = None) -> None:
        self.shape = check_matrix(tuple(matrix.shape))
        self.dtype = np.dtype(matrix.dtype)
        check_real(self.dtype)
        if matrix.format not in ("csr", "csc"):
            with _at_home(matrix, device):
                matrix = (matrix if device is None else matrix.copy()).tocsr()
        if is_long(self.dtype):
            _check_digits(matrix)
        self.matrix, self.device, self.nonzeros = matrix, device, int(matrix.nnz)
        with _at_home(matrix, device):
            self.canonical = device is None or bool(matrix.has_canonical_format)
        self._axis = ROWS if matrix.format == "csr" else COLUMNS
        self.chunk_shape = (1, self.shape[1]) if self._axis == ROWS else (max(self.shape[0], 1), 1)
        self.conversion_bytes = self.nonzeros * (self.dtype.itemsize + matrix.indices.itemsize) + 8 * sum(self.shape)

    def reorient(self, axis: int) -> Source:
        if axis == self._axis:
            return self
        with _at_home(self.matrix, self.device):
            turned = SparseSource(self.matrix.tocsr() if axis == ROWS else self.matrix.tocsc(), self.device)
        turned.feature_names = self.feature_names
        return turned

    def read(self, rows: slice, columns: slice) -> Array:
        with _at_home(self.matrix, self.device):
            block = self._read(rows, columns)
            # Duplicates add up in the stored dtype, as in toarray(). In a small integer, that differs from their sum.
            return summed(block) if is_integer(self.dtype) and self.dtype.itemsize < 4 else block

    def indptr(self, axis: int) -> Array | None:
        return self._host_pointers if axis == self._axis else None

    @cached_property
    def _host_pointers(self) -> Array:
        """So that the host need not wait for the card to find a block."""
        with _at_home(self.matrix, self.device):
            return self.matrix.indptr if self.device is None else self.matrix.indptr.get()

    def _read(self, rows: slice, columns: slice) -> Array:
        matrix, shape = self.matrix, (rows.stop - rows.start, columns.stop - columns.start)
        major, minor = (rows, columns) if self._axis == ROWS else (columns, rows)
        if minor.stop - minor.start < self.shape[1 - self._axis]:
            return matrix[rows, columns]
        if shape == self.shape and self.device is not None and self.canonical:
            return matrix
        start, stop = map(int, self._host_pointers[[major.start, major.stop]])
        pointers = matrix.indptr[major.start : major.stop + 1] - start
        return _like(matrix, matrix.data[start:stop], matrix.indices[start:stop], pointers, shape)
