"""Sparse matrices: SciPy's and CuPy's in memory, and CSR on disk."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import pairwise

import numpy as np

from gpupca._types import Array, DType, HostArray, check_real, is_integer, is_long, is_sparse
from gpupca.backends.sparse import like, summed
from gpupca.sources import tensors
from gpupca.sources.base import COLUMNS, ROWS, Source
from gpupca.sources.dense import ArraySource, check_matrix
from gpupca.sources.integers import EXACT, check_digits

RUN = 2**17  # non-zeros that are read from disk at a time, where only some columns are wanted


def array_source(array: Array) -> Source:
    """For a dense or sparse array, on the host or a GPU."""
    return (SparseSource if is_sparse(array) else ArraySource)(array, tensors.device_id(array))


def dense(block: Array) -> Array:
    if not is_sparse(block):
        return block
    if isinstance(block.data, np.ndarray):
        return block.toarray()
    from gpupca.backends.cuda import sparse

    return sparse.dense(block)


class SparseSource(Source):
    """A matrix in memory, as CSR or CSC."""

    def __init__(self, matrix: Array, device_id: int | None = None) -> None:
        self.shape = check_matrix(tuple(matrix.shape))
        self.dtype = np.dtype(matrix.dtype)
        check_real(self.dtype)
        self.matrix = matrix
        self.device_id = device_id
        with self._own_device():
            if matrix.format not in ("csr", "csc"):
                self.matrix = matrix = (matrix if device_id is None else matrix.copy()).tocsr()
            self.canonical = device_id is None or bool(matrix.has_canonical_format)
        if is_long(self.dtype):  # Sparse arithmetic is in floats.
            self._check_digits()
        self.nonzeros = int(matrix.nnz)
        self._axis = ROWS if matrix.format == "csr" else COLUMNS
        self.chunk_shape = (1, self.shape[1]) if self._axis == ROWS else (max(self.shape[0], 1), 1)
        self.conversion_bytes = self.nonzeros * (self.dtype.itemsize + matrix.indices.itemsize) + 8 * sum(self.shape)

    def _own_device(self) -> AbstractContextManager[object]:
        """Slicing or converting a CuPy matrix runs kernels, which need its own GPU to be current."""
        return nullcontext() if self.device_id is None else self.matrix.data.device

    def _check_digits(self) -> None:
        values = self.matrix.data
        if max(int(values.max(initial=0)), -int(values.min(initial=0))) > EXACT:
            entries = self.matrix.tocoo()
            for column in np.unique(entries.col[abs(entries.data) > EXACT]):
                check_digits(self.matrix[:, [column]].toarray(), str(column))

    def reorient(self, axis: int) -> Source:
        if axis == self._axis:
            return self
        with self._own_device():
            converted = SparseSource(self.matrix.tocsr() if axis == ROWS else self.matrix.tocsc(), self.device_id)
        converted.feature_names = self.feature_names
        return converted

    def read(self, rows: slice, columns: slice) -> Array:
        with self._own_device():
            block = self._read(rows, columns)
            # Duplicates add up in the stored dtype, as in toarray(). In a small integer, that differs from their sum.
            return summed(block) if is_integer(self.dtype) and self.dtype.itemsize < 4 else block

    def indptr(self, axis: int) -> HostArray | None:
        return self._host_indptr if axis == self._axis else None

    @cached_property
    def _host_indptr(self) -> HostArray:
        """So that the host need not wait for the GPU to find a block."""
        with self._own_device():
            return self.matrix.indptr if self.device_id is None else self.matrix.indptr.get()

    def _read(self, rows: slice, columns: slice) -> Array:
        matrix = self.matrix
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        if shape[1 - self._axis] < self.shape[1 - self._axis]:
            return matrix[rows, columns]
        if shape == self.shape and self.device_id is not None and self.canonical:
            return matrix
        major = rows if self._axis == ROWS else columns
        start, stop = map(int, self._host_indptr[[major.start, major.stop]])
        indptr = matrix.indptr[major.start : major.stop + 1] - start
        return like(matrix, matrix.data[start:stop], matrix.indices[start:stop], indptr, shape)


class StoredCsr(Source):
    """CSR on disk. `values` and `indices` are anything that gives a vector when it is sliced."""

    on_disk = True

    def __init__(self, values: Array, indices: Array, indptr: HostArray, n_columns: int, dtype: DType) -> None:
        self._values = values
        self._indices = indices
        self._indptr = indptr
        self.shape = (len(indptr) - 1, n_columns)
        self.dtype = dtype
        self.nonzeros = int(indptr[-1])
        self.chunk_shape = (1, n_columns)

    def indptr(self, axis: int) -> HostArray | None:
        return self._indptr if axis == ROWS else None

    def read(self, rows: slice, columns: slice) -> Array:
        from scipy.sparse import vstack

        runs = [rows] if columns.stop - columns.start == self.shape[1] else self._runs(rows)
        pieces = [SparseSource(self._load(run)).read(slice(0, run.stop - run.start), columns) for run in runs]
        return pieces[0] if len(pieces) == 1 else vstack(pieces, format="csr")

    def _runs(self, rows: slice) -> list[slice]:
        indptr = self._indptr[rows.start : rows.stop + 1]
        cuts = np.searchsorted(indptr[:-1], np.arange(indptr[0] + RUN, indptr[-1], RUN)) + rows.start
        edges = sorted({rows.start, *cuts.tolist(), rows.stop})
        return [slice(*ends) for ends in pairwise(edges)] or [rows]

    def _load(self, rows: slice) -> Array:
        from scipy.sparse import csr_array

        indptr = self._indptr[rows.start : rows.stop + 1]
        entries = slice(int(indptr[0]), int(indptr[-1]))
        values = self._values[entries].astype(self.dtype, copy=False)
        indptr = (indptr - indptr[0]).astype(np.int32 if len(values) < 2**31 else np.int64)
        return csr_array((values, self._indices[entries], indptr), (len(indptr) - 1, self.shape[1]))
