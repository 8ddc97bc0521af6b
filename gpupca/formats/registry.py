"""From what the user typed to files, and from a file to its reader."""

import errno
import glob
import importlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from gpupca.files import PathLike
from gpupca.formats.refusals import Unreadable, listed, reading
from gpupca.formats.table import Request, Table

READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".dat", ".tab", ".data"], "text"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".h5ad"], "hdf5"),
    **{f".{name}": name for name in ("npy", "npz", "mat", "mtx", "zarr")},
}
COMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
UNREAD = {".xlsx", ".xls", ".ods", ".rds", ".rdata", ".pkl", ".pt", ".feather", ".json", ".zip", ".zst", ".tar"}


def extension(path: Path) -> str:
    """In small letters, and looking through one of compression."""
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


def read(path: Path, request: Request) -> Table:
    if extension(path) in UNREAD:
        raise Unreadable(f"Cannot read {path}: {extension(path)} is not supported. Save the table as .csv.")
    if not (path.is_file() or path.is_dir()):
        raise Unreadable(f"Cannot read {path}: it is not a regular file. Save the data to a file first.")
    name = reader_of(path) or "text"
    if name not in ("text", "mtx") and path.suffix.lower() in COMPRESSORS:
        raise Unreadable(f"Cannot read {path} while it is compressed. Unpack it first.")
    if name != "text" and request.skip:
        raise Unreadable(f"--skip leaves out lines of text, and {path} is not a text table. Remove the rows from it.")
    reader = importlib.import_module(f"gpupca.formats.{name}")
    with reading(path, reader.KIND):
        return reader.read(path, request)


def expand(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """The files behind paths, folders and patterns: in the order given, and in counting order within each."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise Unreadable("No file was given.")
    return [file for path in given for match in _matches(Path(path).expanduser()) for file in _files(match)]


def _matches(path: Path) -> list[Path]:
    # Path.glob takes no absolute pattern.
    found = [path] if path.exists() else [Path(p) for p in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not found:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    shards = [match for match in found if not _is_marker(match)] or found
    return sorted(shards, key=_counting_order)


def _files(path: Path) -> list[Path]:
    if not path.is_dir() or reader_of(path):
        return [path]
    files = _shards(path)
    kinds = sorted({extension(file) for file in files})
    if not files:
        raise Unreadable(f"The folder {path} holds no data file. These can be read: {listed(list(READERS), 30)}.")
    if len(kinds) > 1:
        raise Unreadable(
            f"The folder {path} holds several kinds of file ({listed(kinds)}). "
            f"Choose with a pattern, such as '{path / ('*' + kinds[0])}'."
        )
    return files


def _shards(folder: Path) -> list[Path]:
    files = []
    for entry in sorted(folder.iterdir(), key=_counting_order):
        if not _is_marker(entry):
            files += [entry] if reader_of(entry) else _shards(entry) if entry.is_dir() else []
    return files


def _is_marker(path: Path) -> bool:
    """Spark's _SUCCESS, checksums, hidden files and read-me files."""
    return path.name.startswith((".", "_")) or path.name.lower().startswith("readme")


def _counting_order(path: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]
