"""HDF5, with AnnData's .h5ad and Cell Ranger's .h5."""

from pathlib import Path

from gpupca.errors import require
from gpupca.io import hierarchy
from gpupca.io.table import ReadOptions, Table

KIND = "HDF5"


def read(path: Path, request: ReadOptions) -> Table:
    with require("h5py", "io").File(path, "r") as root:
        if request.key is None and "matrix/barcodes" in root:
            from gpupca.io import cellranger

            return cellranger.from_hdf5(path, root["matrix"])
        return hierarchy.table(path, KIND, root, request.key)
