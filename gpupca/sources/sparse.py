"""SciPy's and CuPy's sparse matrices."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from gpupca.backends.base import Array
from gpupca.sources.array import check_matrix
from gpupca.sources.base import COLUMNS, ROWS, Source
from gpupca.sources.dtypes import check_real, is_whole


def is_sparse(matrix: Any) -> bool:
    return hasattr(matrix, "tocsr")


def dense(block: Array) -> Array:
    return block.toarray() if is_sparse(block) else block


def with_values(block: Array, values: Array) -> Array:
    """The same pattern with other values. `astype` would sort the caller's indices in place."""
    return _compressed(type(block), values, block.indices, block.indptr, block.shape)


def summed(block: Array) -> Array:
    """Without duplicate entries, which must be added before they are squared."""
    if not block.has_canonical_format:
        block = block.copy()
        block.sum_duplicates()
    return block


def transposed(block: Array) -> Array:
    """`block.T`, which for part of a SciPy matrix would copy it."""
    if not is_sparse(block) or not isinstance(block.data, np.ndarray):
        return block.T
    other = type(type(block)((1, 1)).T)
    return _compressed(other, block.data, block.indices, block.indptr, block.shape[::-1])


def _compressed(kind: Any, values: Array, indices: Array, pointers: Array, shape: tuple[int, int]) -> Array:
    if not isinstance(values, np.ndarray):  # CuPy's products sort their operand, so it must own its arrays.
        return kind((values, indices, pointers), shape=shape, copy=True)
    matrix = kind(shape, dtype=values.dtype)  # Given the arrays, SciPy's constructor would copy them.
    matrix.data, matrix.indices, matrix.indptr = values, indices, pointers
    return matrix


def _at_home(matrix: Any, device: int | None) -> Any:
    """Slicing or converting a CuPy matrix runs kernels, which need its own card to be current."""
    return nullcontext() if device is None else matrix.data.device


class SparseSource(Source):
    def __init__(self, matrix: Any, device: int | None = None) -> None:
        self.shape = check_matrix(tuple(matrix.shape))
        self.dtype = np.dtype(matrix.dtype)
        check_real(self.dtype)
        if matrix.format not in ("csr", "csc"):
            with _at_home(matrix, device):
                matrix = (matrix if device is None else matrix.copy()).tocsr()
        self.matrix, self.device, self.nonzeros = matrix, device, int(matrix.nnz)
        self._axis = ROWS if matrix.format == "csr" else COLUMNS
        self.grain = (1, self.shape[1]) if self._axis == ROWS else (max(self.shape[0], 1), 1)
        self.turn_bytes = self.nonzeros * (self.dtype.itemsize + matrix.indices.itemsize) + 8 * sum(self.shape)

    def along(self, axis: int) -> Source:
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
            return summed(block) if is_whole(self.dtype) and self.dtype.itemsize < 4 else block

    def pointers(self, axis: int) -> Array | None:
        return self.matrix.indptr if axis == self._axis and self.device is None else None

    def _read(self, rows: slice, columns: slice) -> Array:
        matrix = self.matrix
        major, minor = (rows, columns) if self._axis == ROWS else (columns, rows)
        if minor.stop - minor.start < self.shape[1 - self._axis]:
            return matrix[rows, columns]
        pointers = matrix.indptr[major.start : major.stop + 1]
        stored = slice(int(pointers[0]), int(pointers[-1]))
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        return _compressed(type(matrix), matrix.data[stored], matrix.indices[stored], pointers - pointers[0], shape)
