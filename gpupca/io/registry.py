"""From the paths, folders and patterns that the user gave to files, and from each file to its reader."""

import errno
import glob
import hashlib
import importlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from gpupca.errors import Hint
from gpupca.files import PathLike
from gpupca.io.errors import ReadError, listed, reading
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
    return "mtx" if any(path.glob("matrix.mtx*")) else None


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


class Search:
    """Finds each file once, in the order given, and in natural order (2 before 10) within a folder or pattern."""

    def __init__(self, paths: PathLike | Iterable[PathLike]) -> None:
        given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not given:
            raise ReadError("No file was given.")
        self.files: list[Path] = []
        self._seen: dict[Path, Path] = {}  # by the real path, less any extension of compression
        self._walked: set[Path] = set()
        self._repeats: list[Path] = []
        self._left_out: list[Path] = []
        named: set[Path] = set()
        for path in (Path(path).expanduser() for path in given):
            if path in named:  # To name one file twice, in the same words, is to ask for it twice.
                self.files.append(path)
                continue
            before = len(self.files)
            for match in [path] if path.exists() else self._matches(path):
                for file in self._folder(match) if match.is_dir() and not reader_of(match) else [match]:
                    self._add(file)
            named.update({path}.intersection(self.files[before:]))

    def notes(self) -> list[str]:
        read = {file.resolve() for file in self.files} if self._left_out else set()
        passed = [path for path in dict.fromkeys(self._left_out) if path.resolve() not in read]
        kinds = {"left out, as copies of files that are read": self._repeats, "left out, for their names": passed}
        return [f"{reason}: {listed(paths)}" for reason, paths in kinds.items() if paths]

    def _add(self, file: Path) -> None:
        real = file.resolve()
        key = real.with_suffix("") if real.suffix.lower() in COMPRESSORS else real
        if key not in self._seen:
            self._seen[key] = file
            self.files.append(file)
        elif (twin := self._seen[key]).resolve() != real:
            if _digest(twin) != _digest(file):
                raise ReadError(
                    f"{twin} and {file} look like one file, but hold different data. "
                    "Leave out the one that is stale, or rename one to read both."
                )
            self._repeats.append(file)

    def _matches(self, pattern: Path) -> list[Path]:
        # Path.glob takes no absolute pattern.
        found = {Path(match) for match in glob.glob(str(pattern), recursive=True)}  # noqa: PTH207
        if not found:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(pattern))
        # What lies in a folder that matches comes with that folder.
        outer = sorted((match for match in found if found.isdisjoint(match.parents)), key=_natural_order)
        marked = {path for path in outer if any(_is_marker(part) for part in set(path.parts) - set(pattern.parts))}
        if len(marked) == len(outer):
            return outer
        self._left_out += [path for path in outer if path in marked and _may_be_data(path)]
        return [path for path in outer if path not in marked]

    def _folder(self, folder: Path) -> list[Path]:
        if folder.resolve() in self._walked:
            return []
        before = len(self._left_out)
        files = list(self._walk(folder))
        kinds = sorted({extension(file) for file in files})
        if not files and not self.files:
            raise ReadError(f"The folder {folder} holds no data file. These can be read: {listed(list(READERS), 30)}.")
        if len(kinds) > 1:
            raise ReadError(
                f"The folder {folder} holds several kinds of file ({listed(kinds)}). "
                f"Choose with a pattern, such as '{folder / ('*' + kinds[0])}'."
            )
        for path in self._left_out[before:]:
            if path.suffix.lower() in ARCHIVES and extension(path.with_suffix("")) in kinds:
                raise ReadError(
                    f"Cannot read {path} while it is packed. Unpack it, or leave it out with a pattern, "
                    f"such as '{folder / ('*' + kinds[0])}'."
                )
        return files

    def _walk(self, folder: Path) -> Iterator[Path]:
        self._walked.add(folder.resolve())
        for entry in sorted(folder.iterdir(), key=_natural_order):
            if _is_marker(entry.name):
                self._left_out += [entry] * _may_be_data(entry)
            elif reader_of(entry):
                yield entry
            elif not entry.is_dir():
                self._left_out.append(entry)
            elif entry.resolve() not in self._walked:  # A link may lead back up.
                yield from self._walk(entry)


def _is_marker(name: str) -> bool:
    """Spark's _SUCCESS, checksums, hidden files and read-me files."""
    return name.lower().startswith((".", "_", "readme"))


def _may_be_data(marker: Path) -> bool:
    if marker.name.startswith(".") or marker.name.lower() == "readme.txt":
        return False
    return any(map(reader_of, [marker, *marker.rglob("*")]))


def _digest(path: Path) -> bytes:
    with reading(path, "a compressed file"), opened(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]


def _natural_order(path: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]
