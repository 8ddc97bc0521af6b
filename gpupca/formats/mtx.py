"""Matrix Market, sparse or dense. SciPy reads it whole."""

from pathlib import Path

import numpy as np
import scipy.io

from gpupca.formats.refusals import Unreadable, check_matrix, dimensions
from gpupca.formats.registry import COMPRESSORS
from gpupca.formats.sparse import check_extent, held
from gpupca.formats.table import ArrayTable, Request, Table
from gpupca.sources.array import ArraySource
from gpupca.sources.base import Source

KIND = "Matrix Market"


def read(path: Path, request: Request) -> Table:
    source = load(path)
    return ArrayTable(path, KIND, source, source.shape)


def load(path: Path, transpose: bool = False) -> Source:
    # SciPy unpacks .gz and .bz2 itself. Given an open file in place of a path, mminfo can abort the process.
    rows, columns, entries, _, _, _ = scipy.io.mminfo(path)
    # SciPy allocates what the header asks for. An entry takes a byte or more, and text packs about tenfold.
    if entries > path.stat().st_size * (1_000 if path.suffix.lower() in COMPRESSORS else 1):
        raise Unreadable(
            f"{path} claims {entries:,} entries in {dimensions((rows, columns))}, but has only "
            f"{path.stat().st_size:,} bytes. It is damaged or cut short."
        )
    check_extent(path, (rows, columns))
    matrix = scipy.io.mmread(path)
    matrix = matrix.T if transpose else matrix
    if not isinstance(matrix, np.ndarray):
        return held(path, matrix)
    check_matrix(path, matrix.shape, matrix.dtype)
    return ArraySource(matrix)
