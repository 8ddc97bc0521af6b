"""Datasets of HDF5 and Zarr, once their group is closed."""

import math
from pathlib import Path
from typing import Any

from gpupca.errors import require
from gpupca.io.errors import Shape, check_claim, reading
from gpupca.io.stamps import Stamp


class Stored:
    """It keeps no file open, as each open one takes a descriptor, a lock and half a megabyte."""

    def __init__(self, dataset: Any) -> None:
        self.path, self.name = Path(dataset.file.filename).absolute(), dataset.name
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks
        self._stamp = Stamp(self.path)  # A link may have led to another file than the one that was named.

    def __getitem__(self, index: Any) -> Any:
        with self._stamp.checking(), reading(self.path, "HDF5"), require("h5py", "io").File(self.path, "r") as file:
            return file[self.name][index]


def check_filled(where: object, dataset: Any, limit: int = 2**31) -> None:
    """Both formats let a dataset declare any size, and make up what was never written."""
    shape: Shape = dataset.shape
    check_claim(where, shape, math.prod(shape) * dataset.dtype.itemsize, lambda: _stored_bytes(dataset), limit)


def loadable(path: Path, dataset: Any) -> Any:
    """A dataset that is to be read whole."""
    check_filled(f"{dataset.name} in {path}", dataset, 2**26)
    return dataset


def _stored_bytes(dataset: Any) -> int:
    if hasattr(dataset, "nbytes_stored"):
        return dataset.nbytes_stored()
    if dataset.external:  # HDF5 itself refuses to read past the end of these.
        return dataset.nbytes
    if dataset.is_virtual:
        bounds = [part.vspace.get_select_bounds() for part in dataset.virtual_sources()]
        return sum(math.prod(b - a + 1 for a, b in zip(*ends, strict=True)) for ends in bounds) * dataset.dtype.itemsize
    blocks = getattr(Path(dataset.file.filename).stat(), "st_blocks", 0)  # Space that is only reserved takes none.
    return min(dataset.id.get_storage_size(), 512 * blocks or dataset.nbytes)


def chunk_bytes(node: Any) -> int:
    """Of a dataset, or the largest in a sparse matrix's group. HDF5 reads part of a chunk that has no filter."""
    if not hasattr(node, "shape"):
        return max(chunk_bytes(node[name]) for name in ("data", "indices", "ir") if name in node)
    packed = node.chunks and (not hasattr(node, "id") or node.id.get_create_plist().get_nfilters())
    return math.prod(node.chunks) * node.dtype.itemsize if packed else 0


def detached(dataset: Any) -> Any:
    """The dataset, readable after its file is closed. Zarr's already are."""
    return Stored(dataset) if hasattr(dataset, "file") else dataset
