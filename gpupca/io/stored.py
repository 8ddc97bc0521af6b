"""Datasets of HDF5 and Zarr, and sparse matrices from any file. SciPy trusts their indices, so they are checked."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpupca._types import Array, HostArray
from gpupca.errors import require
from gpupca.io.errors import MAX_UNCHECKED, check_claim, check_matrix, reading
from gpupca.io.matrices import Stamp
from gpupca.sources.base import ROWS, Source
from gpupca.sources.csr import RUN, SparseSource, StoredCsr

Node: TypeAlias = Any  # a dataset or group of h5py or Zarr, which present them alike

_SPARSE = "a sparse matrix"
_MAX_UNCHECKED_LOAD = 2**26  # bytes
_DISK_BLOCK = 512  # bytes, in `st_blocks`


class Stored:
    """An HDF5 dataset. It keeps no file open, as each open one takes a descriptor, a lock and half a megabyte."""

    def __init__(self, dataset: Node) -> None:
        self.path = Path(dataset.file.filename).absolute()
        self.name = dataset.name
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks
        self._stamp = Stamp(self.path)  # A link may have led to another file than the one that was named.

    def __getitem__(self, index: Any) -> Any:
        with self._stamp.checking(), reading(self.path, "HDF5"), require("h5py", "io").File(self.path, "r") as file:
            return file[self.name][index]


def check_filled(where: object, dataset: Node, limit: int = MAX_UNCHECKED) -> None:
    """Both formats let a dataset declare any size, and make up what was never written."""
    claimed = math.prod(dataset.shape) * dataset.dtype.itemsize
    check_claim(where, dataset.shape, claimed, lambda: _stored_bytes(dataset), limit)


def loadable(path: Path, dataset: Node) -> Node:
    """A dataset that is to be read whole."""
    check_filled(f"{dataset.name} in {path}", dataset, _MAX_UNCHECKED_LOAD)
    return dataset


def _stored_bytes(dataset: Node) -> int:
    if hasattr(dataset, "nbytes_stored"):
        return dataset.nbytes_stored()
    if dataset.external:  # HDF5 itself refuses to read past the end of these.
        return dataset.nbytes
    if dataset.is_virtual:
        bounds = [part.vspace.get_select_bounds() for part in dataset.virtual_sources()]
        return sum(math.prod(b - a + 1 for a, b in zip(*ends, strict=True)) for ends in bounds) * dataset.dtype.itemsize
    blocks = getattr(Path(dataset.file.filename).stat(), "st_blocks", 0)  # Space that is only reserved takes none.
    return min(dataset.id.get_storage_size(), _DISK_BLOCK * blocks or dataset.nbytes)


def chunk_bytes(node: Node) -> int:
    """Of a dataset, or the largest in a sparse matrix's group. HDF5 reads part of a chunk that has no filter."""
    if not hasattr(node, "shape"):
        return max(chunk_bytes(node[name]) for name in ("data", "indices", "ir") if name in node)
    packed = node.chunks and (not hasattr(node, "id") or node.id.get_create_plist().get_nfilters())
    return math.prod(node.chunks) * node.dtype.itemsize if packed else 0


def detached(dataset: Node) -> Node:
    """The dataset, readable after its file is closed. Zarr's already are."""
    return Stored(dataset) if hasattr(dataset, "file") else dataset


def check_extent(path: Path, shape: tuple[int, ...]) -> None:
    """Even an empty sparse matrix needs memory for each row or column."""
    check_claim(path, shape, 8 * sum(shape), lambda: sum(file.stat().st_size for file in [path, *path.rglob("*")]))


def loaded_sparse(path: Path, matrix: Array) -> Source:
    """A matrix that its library has loaded whole."""
    check_matrix(path, matrix.shape, matrix.dtype)
    check_extent(path, matrix.shape)
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return SparseSource(matrix)


class CompressedRows(StoredCsr):
    """The CSR matrix whose three arrays are datasets."""

    def __init__(self, path: Path, data: Node, indices: Node, starts: Node, shape: tuple[int, int]) -> None:
        check_matrix(path, shape, data.dtype)
        check_extent(path, shape)
        check_filled(f"{data.name} in {path}", data)
        if loadable(path, starts).shape != (shape[0] + 1,):
            raise ValueError(f"its shape {shape} does not agree with its {starts.shape[0]:,} index pointers")
        indptr = starts[:].astype(np.int64)
        if indptr[0] or indptr[-1] > min(data.shape[0], indices.shape[0]) or (np.diff(indptr) < 0).any():
            raise ValueError(f"its index pointers do not rise from 0 to its {data.shape[0]:,} values")
        # SciPy's sparse matrices hold neither 16-bit floats nor swapped bytes.
        dtype = np.dtype(np.float32) if data.dtype == np.float16 else data.dtype.newbyteorder("=")
        super().__init__(detached(data), detached(indices), indptr, shape[1], dtype)
        self.path = path

    def indptr(self, axis: int) -> HostArray:
        return self._indptr if axis == ROWS else self._column_indptr

    @cached_property
    def _column_indptr(self) -> HostArray:
        """It takes a pass over the indices, as each block of columns will."""
        d = self.shape[1]
        counts = np.zeros(d + 1, np.int64)
        with reading(self.path, _SPARSE):
            for at in range(0, int(self._indptr[-1]), step := max(RUN, d)):
                counts[1:] += np.bincount(self._indices[at : at + step].astype(np.int64).clip(0, d - 1), minlength=d)
        return counts.cumsum()

    def _load(self, rows: slice) -> Array:
        with reading(self.path, _SPARSE):
            block = super()._load(rows)
            block.check_format(full_check=True)
        block.sum_duplicates()
        return block
