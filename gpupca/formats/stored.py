"""HDF5 datasets that keep no file open, as each open one takes a descriptor, a lock and half a megabyte."""

from pathlib import Path
from typing import Any

from gpupca.errors import require
from gpupca.formats.refusals import reading


class Stored:
    def __init__(self, dataset: Any) -> None:
        self.path, self.name = Path(dataset.file.filename).absolute(), dataset.name
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks

    def __getitem__(self, index: Any) -> Any:
        with reading(self.path, "HDF5"), require("h5py", "io").File(self.path, "r") as file:
            return file[self.name][index]


def detached(dataset: Any) -> Any:
    """The dataset, readable after its file is closed. Zarr's already are."""
    return Stored(dataset) if hasattr(dataset, "file") else dataset
