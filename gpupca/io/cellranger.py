"""10x Genomics' Cell Ranger: genes by cells, in a folder or in HDF5, read with cells as rows."""

from pathlib import Path

import numpy as np

from gpupca._types import HostArray
from gpupca.io.errors import ReadError, read_line
from gpupca.io.matrices import Stamp
from gpupca.io.registry import opened
from gpupca.io.stored import CompressedRows, Node, chunk_bytes, detached, loadable
from gpupca.io.table import ArrayTable, ReadOptions, Table, label_reader

KIND = "a Cell Ranger matrix"
READ_AS = "Cell Ranger, cells as rows"


def read(path: Path, options: ReadOptions) -> Table:
    from gpupca.io import mtx  # It loads SciPy's readers.

    with Stamp(matrix := min(path.glob("matrix.mtx*"))).checking():
        source = mtx.load(matrix, transpose=True)
        cells = _first_column(path, ["barcodes"], source.shape[0])
        genes = _first_column(path, ["features", "genes"], source.shape[1])  # by id, as symbols repeat
    return ArrayTable(path, READ_AS, source, source.shape, genes, {"barcode": cells.__getitem__})


def from_hdf5(path: Path, group: Node) -> Table:
    genes, cells = map(int, group["shape"][:])
    source = CompressedRows(path, group["data"], group["indices"], group["indptr"], (cells, genes))
    names = label_reader(path, loadable(path, group["features/id"]))(slice(None))
    barcodes = label_reader(path, detached(group["barcodes"]))
    found = ArrayTable(path, READ_AS, source, source.shape, names, {"barcode": barcodes})
    found.chunk_bytes = chunk_bytes(group)
    return found


def _first_column(folder: Path, stems: list[str], length: int) -> HostArray:
    paths = [path for stem in stems for path in sorted(folder.glob(f"{stem}.tsv*"))]
    if not paths:
        raise ReadError(f"{folder} has a matrix.mtx but no {stems[0]}.tsv. Add it, or give the .mtx file itself.")
    with opened(paths[0], "rt", encoding="utf-8-sig") as file:
        lines = iter(lambda: read_line(file, paths[0]), "")
        names = [line.partition("\t")[0].strip() for line in lines if not line.isspace()]
    if len(names) != length:
        raise ReadError(f"{paths[0]} has {len(names):,} lines, but the matrix beside it needs {length:,}.")
    return np.array(names, object)
