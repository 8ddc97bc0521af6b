"""What a reader is asked, and what it gives back: one file's columns, before any are selected."""

import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gpupca._types import Array, HostArray
from gpupca.io.errors import ReadError, Shape, dimensions
from gpupca.io.matrices import SMALL_BUFFER, Matrix, Positions, Stamp, chunks_of, pick
from gpupca.sources.base import Source
from gpupca.sources.csr import dense

Labels: TypeAlias = dict[str, HostArray]  # for some consecutive rows, by the label's name
LabelReader: TypeAlias = Callable[[slice], HostArray]  # reads those rows of one label
Beside: TypeAlias = Mapping[str, LabelReader]  # the labels that are stored apart from the matrix
Names: TypeAlias = Iterable[object] | None

ROW_NAMES = "row"  # the name of a first column that has none
IDENTIFIERS = {"id", "index", "row", "unnamed: 0"}  # columns so named are labels even when they hold numbers
_DATES = {"date", "datetime", "timestamp"}
_ID_SUFFIX = re.compile(r"([_ .](?i:id)|[a-z]I[Dd])$")
CELL_RANGER = "Cell Ranger, cells as rows"  # It stores genes by cells.
LABEL_ROWS = 2**15
LONGEST_LABEL = 2**20  # characters, in a binary file


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `scan` that a reader needs."""

    key: str | None = None
    columns: Sequence[str | int] | None = None
    drop: Sequence[str | int] = ()
    labels: Sequence[str | int] = ()
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip: Collection[int] = ()
    keep_totals: bool = False


class Table(ABC):
    """A file's `width` columns. Labels stored beside them, the `extras`, take the positions after those."""

    path: Path
    stamp: Stamp  # from before the file was first read
    kind: str  # the format, and the part of the file, in words
    width: int
    rows: int | None = None  # None until a pass has counted them
    names: Sequence[str] | None = None
    text: Collection[int] = ()  # the columns that are labels unless the user says otherwise
    extras: Sequence[str] = ()
    notes: Sequence[str] = ()
    left_out: Sequence[str] = ()  # notes on rows that are not read; a pass may find more
    chunk_bytes = 0  # of the largest part that has to be unpacked whole
    image_shape: Shape | None = None  # of one row, in a flattened stack

    @abstractmethod
    def matrix(self, positions: Positions | None) -> Matrix:
        """Those columns, in that order, with NaN for missing values. None means all: there may be too many to list."""

    @abstractmethod
    def labels(self, positions: Sequence[int]) -> Iterator[Labels]:
        """Those columns, at least one, as labels."""

    def count(self) -> int:
        assert self.rows is not None
        return self.rows

    def label_chunk_lengths(self) -> Iterator[int]:
        return (min(LABEL_ROWS, self.count() - at) for at in range(0, self.count(), LABEL_ROWS))

    def or_all(self, positions: Positions | None) -> Positions:
        return np.arange(self.width) if positions is None else positions

    def name(self, position: int) -> str:
        if position >= self.width:
            return self.extras[position - self.width]
        return self.names[position] if self.names else f"column_{position + 1}"

    def label_names(self, positions: Sequence[int]) -> list[str]:
        return distinct(self.name(position) for position in positions)


class ArrayTable(Table):
    """A matrix of numbers, perhaps with names and labels that are stored beside it."""

    def __init__(
        self, path: Path, kind: str, values: Matrix, shape: Shape, names: Names = None, beside: Beside | None = None
    ) -> None:
        self.path = path
        self.kind = kind
        self.values = values
        self.rows = shape[0]
        self.width = math.prod(shape[1:])
        self.names = None if names is None else [clean_name(name) for name in names]
        if isinstance(values, Source) and not values.on_disk:
            self.chunk_bytes = values.storage.bytes
        self.beside = beside or {}
        self.extras = list(self.beside)
        if len(shape) > 2:
            self.image_shape = tuple(shape[1:])
            self.notes = [f"a stack of {dimensions(shape)}, flattened to one row for each of {shape[0]:,}"]

    def matrix(self, positions: Positions | None) -> Matrix:
        return self.values if positions is None else pick(self.values, positions)

    def labels(self, positions: Sequence[int]) -> Iterator[Labels]:
        names = dict(zip(positions, self.label_names(positions), strict=True))
        inner = [position for position in positions if position < self.width]
        at = 0
        empty = (np.empty((n_rows, 0)) for n_rows in self.label_chunk_lengths())
        for block in chunks_of(self.matrix(np.array(inner)), SMALL_BUFFER) if inner else empty:
            columns = dict(zip(inner, dense(block).T, strict=True))
            span = slice(at, at := at + block.shape[0])
            yield {
                name: columns[p] if p in columns else decoded(self.beside[self.name(p)](span))
                for p, name in names.items()
            }


def clean_name(name: object) -> str:
    """A name as it is compared: no padding, and one spelling of each accent."""
    return unicodedata.normalize("NFC", name.decode() if isinstance(name, bytes) else str(name)).strip()


def is_identifier(name: str) -> bool:
    """Also sample_id, Sample ID and SampleID, but not lipid; and a date that is saved as a number."""
    folded = name.lower()
    return folded in IDENTIFIERS or folded in _DATES or (folded.endswith("id") and bool(_ID_SUFFIX.search(name)))


def decoded(values: Array) -> HostArray:
    """Numbers as they are, and any kind of text as Python strings."""
    values = np.asarray(values)
    if values.dtype.kind in "biuf":
        return values
    return np.array([v.decode() if isinstance(v, bytes) else str(v) for v in values.tolist()], object)


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with underscores added to any that repeats or is taken."""
    seen = set(taken)
    result = []
    for name in names:
        while name in seen:
            name += "_"
        seen.add(name)
        result.append(name)
    return result


def label_reader(where: object, vector: Array) -> LabelReader:
    """Text of a fixed width is padded to its longest entry, so few entries are read at a time."""
    if (size := vector.dtype.itemsize // (4 if vector.dtype.kind == "U" else 1)) > LONGEST_LABEL:
        raise ReadError(
            f"{where} has labels of {size:,} characters, and the limit is {LONGEST_LABEL:,}. "
            "Save the file without them."
        )
    return partial(_read_pieces, vector, max(SMALL_BUFFER // max(vector.dtype.itemsize, 1), 1))


def _read_pieces(vector: Array, step: int, span: slice) -> HostArray:
    start, stop, _ = span.indices(vector.shape[0])
    return np.concatenate([decoded(vector[at : min(at + step, stop)]) for at in range(start, stop, step) or [start]])


def names_and_labels(path: Path, vectors: Mapping[str, Array], shape: Shape) -> tuple[Names, Beside]:
    """Among the 1-D arrays next to a matrix: its feature names, and the labels, which are as long as it is."""
    titles = [
        name
        for name in ("feature_names", "columns", "features")
        if name in vectors and vectors[name].shape == (math.prod(shape[1:]),) and vectors[name].dtype.kind in "SUOT"
    ]
    labels = {
        name: label_reader(f"{name} in {path}", vector)
        for name, vector in vectors.items()
        if vector.shape == shape[:1] and name not in titles
    }
    return label_reader(f"{titles[0]} in {path}", vectors[titles[0]])(slice(None)) if titles else None, labels
