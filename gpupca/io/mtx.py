"""Matrix Market, sparse or dense, and Cell Ranger's folders around it. SciPy reads it whole."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io

from gpupca._types import HostArray
from gpupca.io.errors import LONGEST_LINE, ReadError, check_matrix, dimensions, long_line_error, read_line
from gpupca.io.matrices import Stamp
from gpupca.io.registry import COMPRESSORS, opened
from gpupca.io.stored import check_extent, loaded_sparse
from gpupca.io.table import CELL_RANGER, ArrayTable, ReadOptions, Table
from gpupca.sources.base import Source
from gpupca.sources.dense import ArraySource

KIND = "Matrix Market"
_MAX_COMPRESSION = 1_000


def read(path: Path, options: ReadOptions) -> Table:
    if path.is_dir():
        return _cell_ranger(path)
    source = _load(path)
    return ArrayTable(path, KIND, source, source.shape)


def _load(path: Path, transpose: bool = False) -> Source:
    rows, columns, entries, _, _, _ = _parsed(scipy.io.mminfo, path)
    # SciPy allocates what the header asks for. An entry takes a byte or more, before compression.
    if entries > path.stat().st_size * (_MAX_COMPRESSION if path.suffix.lower() in COMPRESSORS else 1):
        raise ReadError(
            f"{path} claims {entries:,} entries in {dimensions((rows, columns))}, but has only "
            f"{path.stat().st_size:,} bytes. It is damaged or cut short."
        )
    check_extent(path, (rows, columns))
    matrix = _parsed(scipy.io.mmread, path)
    matrix = matrix.T if transpose else matrix
    if not isinstance(matrix, np.ndarray):
        return loaded_sparse(path, matrix)
    check_matrix(path, matrix.shape, matrix.dtype)
    return ArraySource(matrix)


def _parsed(parse: Callable[[Any], Any], path: Path) -> Any:
    if path.suffix.lower() not in COMPRESSORS:
        return parse(path)
    with opened(path, "rb") as file:
        return parse(_Lines(file, path))


@dataclass
class _Lines:
    """It refuses an endless line. It has no `seek`: SciPy's call of that on closing can abort the process."""

    file: IO[bytes]
    path: Path
    length: int = 0  # of the line so far

    def read(self, size: int) -> bytes:
        data = self.file.read(size)
        self.length = 0 if b"\n" in data else self.length + len(data)
        if self.length > LONGEST_LINE:
            raise long_line_error(self.path)
        return data


def _cell_ranger(path: Path) -> Table:
    with Stamp(matrix := min(path.glob("matrix.mtx*"))).checking():
        source = _load(matrix, transpose=True)
        cells = _first_column(path, ["barcodes"], source.shape[0])
        genes = _first_column(path, ["features", "genes"], source.shape[1])  # by id, as symbols repeat
    return ArrayTable(path, CELL_RANGER, source, source.shape, genes, {"barcode": cells.__getitem__})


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
