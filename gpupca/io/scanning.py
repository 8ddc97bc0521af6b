"""A lazy matrix over one file or many."""

import copy
import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.files import PathLike
from gpupca.io import registry
from gpupca.io.columns import Selection, select
from gpupca.io.errors import ReadError, Shape, listed, warn_left_out
from gpupca.io.matrices import CHUNK_CELLS, Chunks, Matrix, Transposed, chunks_of, materialise
from gpupca.io.registry import Search
from gpupca.io.table import ArrayTable, Labels, ReadOptions, Table
from gpupca.sources.base import ROWS, Source
from gpupca.sources.csr import SparseSource
from gpupca.sources.dense import ArraySource
from gpupca.sources.shards import Shards, stack
from gpupca.sources.spill import Spool

Columns = str | int | Iterable[str | int]

HELD_BYTES = 2**21  # in memory, of all the shards that are loaded whole
_SPARSE_BYTES = 2**26  # Up to this size, a sparse matrix on disk is worth loading for an iteration's many passes.
_SUMMARY_LINES = 16


class Scan:
    """The rows of some files, one file after another. No value is read until it is needed."""

    is_remote = False  # whether a cluster's workers read the files

    def __init__(self, parts: Sequence[Selection], passed_over: Sequence[str] = ()) -> None:
        self.parts = parts
        self.passed_over = passed_over

    @property
    def paths(self) -> list[Path]:
        return [part.table.path for part in self.parts]

    @property
    def shape(self) -> tuple[int, int]:
        """(samples, features). The rows of a text file are counted in one pass, once."""
        return sum(part.table.count() for part in self.parts), self.parts[0].width

    @cached_property
    def feature_names(self) -> list[str] | None:
        return self.parts[0].names

    @property
    def image_shape(self) -> Shape | None:
        """The shape of one row, if the file is a stack of images and all their pixels are features."""
        first = self.parts[0]
        return first.table.image_shape if first.features is None else None

    @cached_property
    def label_names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.table.label_names(part.labels)))

    @cached_property
    def labels(self) -> Labels:
        """Every label of every row, by the label's name."""
        chunks = list(self.label_chunks())
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in self.label_names}

    @property
    def left_out(self) -> list[str]:
        """Notes on the files and rows that are not read. A pass over a large text file may add to them."""
        return [*self.passed_over, *(f"{p.table.path}: {note}" for p in self.parts for note in p.table.left_out)]

    def label_chunks(self) -> Iterator[Labels]:
        """The labels, some rows at a time. One that a shard lacks is empty there."""
        for part in self.parts if self.label_names else ():
            for chunk in part.label_chunks() if part.labels else map(_blank_labels, part.table.label_chunk_lengths()):
                blank = np.full(len(next(iter(chunk.values()))), "", object)
                yield {name: chunk.get(name, blank) for name in self.label_names}

    def matrix(self, features: Sequence[str] | None = None) -> Matrix:
        """The numbers. Files that name their columns give those called `features`, in that order."""
        if features is None:
            self._check_alike()
        names = self.feature_names if features is None else list(features)
        matrices = [part.matrix(names) for part in self.parts]
        if self._counted and 0 < math.prod(self.shape) <= CHUNK_CELLS:  # In memory, they suit any solver.
            filled = (matrix for matrix, part in zip(matrices, self.parts, strict=True) if part.table.rows)
            matrices = [m if isinstance(m, Source) else ArraySource(stack(list(m))) for m in filled]
        sources = [matrix for matrix in matrices if isinstance(matrix, Source)]
        whole: Matrix
        if len(matrices) == 1:
            whole = copy.copy(matrices[0])
        elif len(sources) == len(matrices):
            whole = Shards(sources)
        else:
            whole = Chunks(lambda spare: (chunk for matrix in matrices for chunk in chunks_of(matrix, spare)))
        whole.feature_names = names
        if isinstance(whole, Chunks) and self._counted:
            whole.rows = self.shape[0]
        return whole

    @property
    def _counted(self) -> bool:
        return all(part.table.rows is not None for part in self.parts)

    def _check_alike(self) -> None:
        first = self.parts[0]
        for part in self.parts[1:]:
            if self.feature_names and (names := part.names):
                first.matched(names)  # A column that only a later shard has would be lost.
            elif part.names:
                raise ReadError(
                    f"{part.table.path} names its columns and {first.table.path} does not. Give the named file first."
                )
            elif part.width != first.width:
                raise ReadError(
                    f"{part.table.path} has {part.width:,} columns of numbers, "
                    f"but {first.table.path} has {first.width:,}."
                )

    def suit_budget(self, memory: float) -> None:
        """Warn of what cannot be read within it, and load sparse matrices that take little of it."""
        tables = [part.table for part in self.parts]
        largest = max(tables, key=lambda table: table.chunk_bytes)
        if largest.chunk_bytes > memory:
            warnings.warn(
                f"{largest.path} can be read only {largest.chunk_bytes / 1e6:,.1f} MB at a time, which is more than "
                f"the {memory / 1e6:,.1f} MB allowed. To stay within that, save it as HDF5 or Zarr in smaller chunks.",
                stacklevel=2,
            )
        sources = {t: t.values for t in tables if isinstance(t, ArrayTable) and isinstance(t.values, Source)}
        sparse = {table: source for table, source in sources.items() if source.on_disk and source.nonzeros is not None}
        if sum(source.storage.bytes for source in sparse.values()) <= min(_SPARSE_BYTES, memory / 16):
            for table, source in sparse.items():
                with table.stamp.checking():
                    table.values = SparseSource(source.block(ROWS, slice(0, table.count())))

    def check_unchanged(self) -> None:
        for part in self.parts:
            part.table.stamp.check()

    def locate(self, row: int) -> str:
        """A row of the matrix, counted from 0, in words that lead to it in the files."""
        for part in self.parts:
            if part is self.parts[-1] or row < part.table.count():
                break
            row -= part.table.count()
        place = f"{part.table.path}, data row {row + 1:,}"
        for chunk in part.label_chunks(1):
            (values,) = chunk.values()
            if row < len(values):
                return f"{place} ({str(values[row])[:40]!r})"
            row -= len(values)
        return place

    def summary(self) -> str:
        """What is read, in a few lines. It takes no pass over a large file, whose rows it leaves uncounted."""
        first = self.parts[0]
        others = len(self.parts) - 1
        rows = f"{self.shape[0]:,} rows x" if self._counted else "rows not yet counted,"
        files = f"{first.table.path}" + f" and {others:,} more file{'s' * (others > 1)}" * bool(others)
        names = self.feature_names
        lines = [
            f"{files}: {rows} {first.width:,} features ({first.table.kind})",
            f"features: {listed(names, 6) if names else 'unnamed'}",
            f"labels: {listed(self.label_names) or 'none'}",
            *first.table.notes,
            *self.left_out,
        ]
        for part in self.parts[1:]:
            lines += [f"{part.table.path}: {note}" for note in part.table.notes if note not in first.table.notes][:2]
        if len(lines) > _SUMMARY_LINES:
            lines[_SUMMARY_LINES - 1 :] = [f"and {len(lines) - _SUMMARY_LINES + 1:,} more notes"]
        return "\n  ".join(lines)

    def __repr__(self) -> str:
        return self.summary()


def scan(
    path_or_paths: PathLike | Iterable[PathLike],
    *,
    key: str | None = None,
    columns: Columns | None = None,
    drop: Columns | None = None,
    labels: Columns | None = None,
    transpose: bool = False,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip: int | Collection[int] = (),
    keep_totals: bool = False,
) -> Scan:
    """A lazy matrix over files, folders or patterns, to give to `fit` or `transform`.

    key: the variable, dataset or list column to read, where a file holds several.
    columns, drop, labels: the columns to use, to leave out, and to carry along as labels. Each is a name, a
        pattern ("gene_*"), a range ("a:f"), a number from 1 as a string ("3", "2-5"), or an index from 0 (2, -1).
        A boolean mask has an entry for each of the file's columns, or for each of its features.
    transpose: the file's rows are the features. The three above still mean the file's own columns.
    header, delimiter, decimal: how text is laid out; found from the file by default. `encoding` defaults to UTF-8.
        Where `decimal` is given, separators of thousands are read too.
    skip: lines of text to leave out, counted from 1.
    keep_totals: read as data a row that looks like totals.
    """
    if not isinstance(header, bool | None):
        raise ValueError(f"header must be True, False or None, not {header!r}. To leave out lines, use skip=.")
    lines = _as_list(skip)
    if any(isinstance(line, bool | str) for line in lines):
        raise ValueError("skip takes the numbers of lines, counted from 1, and not a mask or text.")
    selection = (None if columns is None else _as_list(columns), _as_list(drop), _as_list(labels))
    options = ReadOptions(key, *selection, header, delimiter, decimal, encoding, frozenset(lines), keep_totals)
    search = Search(path_or_paths)
    parts = []
    shards = _LoadedShards()
    for path in search.files:
        part = select(registry.read(path, options), options)
        parts.append(_transposed(part) if transpose else part)
        if len(search.files) > 1:
            shards.add(parts[-1].table)
    found = Scan(parts, search.notes())
    for note in found.passed_over:
        warn_left_out(note)
    return found


def _as_list(given: Any) -> list[Any]:
    """As a list of Python's own values, so that any library's True is a bool."""
    given = _native(given)
    if given is None:
        return []
    return list(map(_native, given)) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _native(value: Any) -> Any:
    return next((getattr(value, name)() for name in ("tolist", "to_pylist") if hasattr(value, name)), value)


def _blank_labels(n_rows: int) -> Labels:
    return {"": np.full(n_rows, "", object)}


class _LoadedShards:
    """Shards that their library loads whole go to one temporary file, so that one is in memory at a time."""

    n_bytes = 0
    spool: Spool | None = None

    def add(self, table: Table) -> None:
        if isinstance(table, ArrayTable) and isinstance(source := table.values, Source) and not source.on_disk:
            self.n_bytes += source.storage.bytes
            if self.n_bytes > HELD_BYTES:
                self.spool = self.spool or Spool()
                table.values = self.spool.keep(source.block(ROWS, slice(0, table.count())))


def _transposed(part: Selection) -> Selection:
    """The transpose: the first label names the features, and the column names become the label."""
    table = part.table
    values = part.matrix()
    if not isinstance(values, Source):
        values = materialise(values, (table.count(), part.width))
    names = [name for chunk in part.label_chunks(1) for column in chunk.values() for name in column]
    beside = {"sample": np.array(part.names, object).__getitem__} if part.names else {}
    kind = f"{table.kind}, transposed"
    result = ArrayTable(table.path, kind, Transposed(values), values.shape[::-1], names or None, beside)
    for shared in "notes", "left_out", "stamp", "chunk_bytes":
        setattr(result, shared, getattr(table, shared))
    return select(result, ReadOptions())
