"""NumPy's .npy and .npz, and SciPy's sparse matrices in the same wrapping."""

import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from gpupca._types import DType, HostArray
from gpupca.io.errors import ReadError, Shape, check_matrix, choose, dimensions, reading
from gpupca.io.matrices import Chunks, Matrix, Transposed, chunk_cells, materialise
from gpupca.io.stored import loaded_sparse
from gpupca.io.table import ArrayTable, ReadOptions, Table, names_and_labels
from gpupca.sources.dense import ArraySource
from gpupca.sources.npy import BytesSource, NpySource

KIND = "a NumPy file"
_ZIP_HEADER = struct.Struct("<26xHH")  # an entry's local header, which ends with the lengths of two more fields
MODEL_MARK = "gpupca_version"


@dataclass(frozen=True)
class Member:
    """One array of an archive, known from its header."""

    path: Path
    entry: str
    shape: Shape
    fortran: bool
    dtype: DType
    offset: int  # of the values in the entry
    start: int | None  # of the entry in the archive, unless it is compressed

    def load(self) -> HostArray:
        with reading(self.path, KIND), zipfile.ZipFile(self.path) as archive, archive.open(self.entry) as file:
            return np.lib.format.read_array(file)

    def chunks(self, spare: float) -> Iterator[HostArray]:
        """The rows as they are stored, which in Fortran order are the columns."""
        n, *rest = self.shape[::-1] if self.fortran else self.shape
        d = math.prod(rest)
        with reading(self.path, KIND), zipfile.ZipFile(self.path) as archive, archive.open(self.entry) as file:
            file.read(self.offset)
            step = max(chunk_cells(spare) // d, 1)
            for at in range(0, n, step):
                rows = min(step, n - at)
                yield np.frombuffer(file.read(rows * d * self.dtype.itemsize), self.dtype).reshape(rows, d)

    def matrix(self) -> Matrix:
        if self.fortran and len(self.shape) > 2:
            return ArraySource(self.load().reshape(self.shape[0], -1))
        shape = (self.shape[0], math.prod(self.shape[1:]))
        if self.start is not None:
            return BytesSource(str(self.path), shape, self.dtype, self.start + self.offset, self.fortran)
        stream = Chunks(self.chunks)
        return Transposed(materialise(stream, shape[::-1])) if self.fortran else stream


class Vector:
    """A 1-D member that is read on demand. It stays open to its end, as compressed bytes can only be read onwards."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.shape, self.dtype = member.shape, member.dtype
        self._file: IO[bytes] | None = None

    def __getitem__(self, span: slice) -> HostArray:
        member = self.member
        size = self.dtype.itemsize
        file, self._file = self._file, None  # taken, so that no other reader moves it
        with reading(member.path, KIND):
            if file is None:
                with zipfile.ZipFile(member.path) as archive:
                    file = archive.open(member.entry)
            file.seek(member.offset + span.start * size)
            values = np.frombuffer(file.read((span.stop - span.start) * size), self.dtype)
        if span.stop < self.shape[0]:
            self._file = file
        else:
            file.close()
        return values


def read(path: Path, options: ReadOptions) -> Table:
    if path.suffix.lower() == ".npy":
        source = NpySource(path, flatten=True)
        return ArrayTable(path, f"NumPy {source.dtype.name}", source, source.stored_shape)
    with zipfile.ZipFile(path) as archive:
        members = {e[:-4]: _member(path, archive, e) for e in archive.namelist() if e.endswith(".npy")}
    if options.key is None and MODEL_MARK in members:
        raise ReadError(f"{path} is a gpupca model, not data.")
    if options.key is None and {"format", "shape", "data"} <= members.keys():
        return _sparse(path)
    key = choose(path, {k: m.shape for k, m in members.items() if m.dtype.kind in "biufc"}, options.key)
    member = members[key]
    check_matrix(f"{key} in {path}", member.shape, member.dtype)
    vectors = {k: Vector(m) for k, m in members.items() if len(m.shape) == 1 and m.dtype.kind in "biufSU"}
    kind = f"{key} in a NumPy archive, {member.dtype.name}"
    return ArrayTable(path, kind, member.matrix(), member.shape, *names_and_labels(path, vectors, member.shape))


def is_model(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # If it is no archive, its own reader says so.
        return f"{MODEL_MARK}.npy" in archive.namelist()
    return False


def _member(path: Path, archive: zipfile.ZipFile, entry: str) -> Member:
    npy = np.lib.format
    with archive.open(entry) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        member = Member(path, entry, *read_header(file), file.tell(), _start(path, archive.getinfo(entry)))
    size = archive.getinfo(entry).file_size
    if not member.dtype.hasobject and math.prod(member.shape) * member.dtype.itemsize > size:
        raise ReadError(f"{entry} in {path} claims to be {dimensions(member.shape)}, but has {size:,} bytes.")
    return member


def _start(path: Path, entry: zipfile.ZipInfo) -> int | None:
    if entry.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as file:
        file.seek(entry.header_offset)
        return sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))) + file.tell()


def _sparse(path: Path) -> Table:
    import scipy.sparse

    source = loaded_sparse(path, scipy.sparse.load_npz(path))
    return ArrayTable(path, f"SciPy sparse {source.dtype.name}", source, source.shape)
