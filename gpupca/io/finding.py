"""From the paths, folders and patterns that the user gave to files: each once, and none passed over unsaid."""

import errno
import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpupca.files import PathLike
from gpupca.io.errors import ReadError, listed, reading
from gpupca.io.registry import ARCHIVES, COMPRESSORS, READERS, extension, opened, reader_of


class Search:
    """`files` are in the order given, and in counting order within each folder or pattern."""

    def __init__(self, paths: PathLike | Iterable[PathLike]) -> None:
        given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not given:
            raise ReadError("No file was given.")
        self.files: list[Path] = []
        self._seen: dict[Path, Path] = {}  # by the real path, less any extension of compression
        self._walked: set[Path] = set()
        self._repeats: list[Path] = []
        self._passed: list[Path] = []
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
        read = {file.resolve() for file in self.files} if self._passed else set()
        passed = [path for path in dict.fromkeys(self._passed) if path.resolve() not in read]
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
        outer = sorted((match for match in found if found.isdisjoint(match.parents)), key=_counting_order)
        marked = {path for path in outer if any(_is_marker(part) for part in set(path.parts) - set(pattern.parts))}
        if len(marked) == len(outer):
            return outer
        self._passed += [path for path in outer if path in marked and _may_be_data(path)]
        return [path for path in outer if path not in marked]

    def _folder(self, folder: Path) -> list[Path]:
        if folder.resolve() in self._walked:
            return []
        before = len(self._passed)
        files = list(self._walk(folder))
        kinds = sorted({extension(file) for file in files})
        if not files and not self.files:
            raise ReadError(f"The folder {folder} holds no data file. These can be read: {listed(list(READERS), 30)}.")
        if len(kinds) > 1:
            raise ReadError(
                f"The folder {folder} holds several kinds of file ({listed(kinds)}). "
                f"Choose with a pattern, such as '{folder / ('*' + kinds[0])}'."
            )
        for path in self._passed[before:]:
            if path.suffix.lower() in ARCHIVES and extension(path.with_suffix("")) in kinds:
                raise ReadError(
                    f"Cannot read {path} while it is packed. Unpack it, or leave it out with a pattern, "
                    f"such as '{folder / ('*' + kinds[0])}'."
                )
        return files

    def _walk(self, folder: Path) -> Iterator[Path]:
        self._walked.add(folder.resolve())
        for entry in sorted(folder.iterdir(), key=_counting_order):
            if _is_marker(entry.name):
                self._passed += [entry] * _may_be_data(entry)
            elif reader_of(entry):
                yield entry
            elif not entry.is_dir():
                self._passed.append(entry)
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


def _counting_order(path: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]
