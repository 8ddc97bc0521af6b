"""NumPy's .npy."""

from pathlib import Path

from gpupca.io.table import ArrayTable, ReadOptions, Table
from gpupca.sources.npy import NpySource

KIND = "a NumPy array"


def read(path: Path, request: ReadOptions) -> Table:
    source = NpySource(path, flatten=True)
    return ArrayTable(path, f"NumPy {source.dtype.name}", source, source.stored_shape)
