"""From a file to its reader."""

import importlib
from pathlib import Path
from typing import IO, Any

from gpupca.errors import Hint
from gpupca.io.errors import ReadError, reading
from gpupca.io.matrices import Stamp
from gpupca.io.table import ReadOptions, Table

READERS = {  # The modules of this package, each with a `KIND` and a `read`.
    **dict.fromkeys([".csv", ".tsv", ".txt", ".dat", ".tab", ".data"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".h5ad"], "hdf5"),
    **dict.fromkeys([".npy", ".npz"], "npy"),
    **{f".{name}": name for name in ("mat", "mtx", "zarr")},
}
COMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
ARCHIVES = {".zip", ".zst", ".tar", ".7z", ".rar", ".lz4"}
UNREAD = {".xlsx", ".xls", ".ods", ".rds", ".rdata", ".pkl", ".pt", ".feather", ".json", *ARCHIVES}


def extension(path: Path) -> str:
    """In lower case, and without that of any compression."""
    suffix = path.suffix.lower()
    return path.with_suffix("").suffix.lower() if suffix in COMPRESSORS else suffix


def opened(path: Path, mode: str, **text: Any) -> IO[Any]:
    """`open`, through the compression that the extension names."""
    return importlib.import_module(COMPRESSORS.get(path.suffix.lower(), "io")).open(path, mode, **text)


def reader_of(path: Path) -> str | None:
    if not path.is_dir():
        return READERS.get(extension(path))
    if any((path / marker).exists() for marker in ("zarr.json", ".zarray", ".zgroup")):
        return "zarr"
    return "cellranger" if any(path.glob("matrix.mtx*")) else None


def read(path: Path, options: ReadOptions) -> Table:
    if extension(path) in UNREAD:
        raise ReadError(f"Cannot read {path}: {extension(path)} is not supported. Save the table as .csv.")
    if not (path.is_file() or path.is_dir()):
        raise ReadError(f"Cannot read {path}: it is not a regular file. Save the data to a file first.")
    name = reader_of(path) or "csv"
    if name not in ("csv", "mtx") and path.suffix.lower() in COMPRESSORS:
        raise ReadError(f"Cannot read {path} while it is compressed. Unpack it first.")
    if name != "csv" and options.skip:
        raise ReadError(
            Hint("skip"), f" leaves out lines of text, and {path} is not a text table. Remove the rows from it."
        )
    reader = importlib.import_module(f"gpupca.io.{name}")
    stamp = Stamp(path)
    with stamp.checking(), reading(path, reader.KIND):
        table = reader.read(path, options)
    table.stamp = stamp
    return table
