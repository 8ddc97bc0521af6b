"""Rows of numbers, with their labels, into a file whose extension names its format."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.backends.base import Array, Sink
from gpupca.errors import require
from gpupca.files import PathLike, atomic
from gpupca.formats.registry import COMPRESSORS, extension, opened
from gpupca.formats.table import Labels, distinct
from gpupca.formats.text.cells import NUMBER
from gpupca.formats.views import CHUNK_CELLS
from gpupca.sources.base import ROWS, Source
from gpupca.sources.npy import NpySink, NpySource, npy_sink

Pieces = Iterator[tuple[Labels, Array]]


def output_format(path: PathLike) -> str:
    """The extension, if it is one that can be written."""
    kind = extension(Path(path))
    compressed = Path(path).suffix.lower() in COMPRESSORS
    if kind not in ((".csv", ".tsv") if compressed else (".csv", ".tsv", ".npy", ".parquet")):
        raise ValueError(f"Cannot write {path}: end its name with .npy, .csv, .tsv, .csv.gz or .parquet.")
    if kind == ".parquet":
        require("pyarrow", "io")
    return kind


@contextmanager
def writer(path: PathLike, names: Sequence[str], dtype: Any, labels: Iterable[Labels] = ()) -> Iterator[Sink]:
    """Take pieces of rows, as `sink[span] = piece` in any order. The file appears when the block ends well.

    `names` head the columns, and `labels` come before them, in chunks of any length. A .npy has room for neither.
    """
    if output_format(path) == ".npy":
        with npy_sink(path, len(names), np.dtype(dtype)) as sink:
            yield sink
        return
    # A table is written in order, so the pieces are gathered first, on the disk that must hold the result anyway.
    with atomic(path) as draft, tempfile.TemporaryDirectory(prefix=".gpupca-", dir=draft.parent) as folder:
        gathered = Path(folder, "rows.npy")
        with gathered.open("wb") as file:
            sink = NpySink(file, len(names), np.dtype(dtype))
            yield sink
            sink.write_header()
        write = _write_parquet if output_format(path) == ".parquet" else _write_text
        write(draft, names, _pieces(NpySource(gathered), labels))


def _pieces(values: Source, labels: Iterable[Labels]) -> Pieces:
    """At least one piece, so that a table with no rows still has its columns."""
    (n, d), at = values.shape, 0
    step = max(CHUNK_CELLS // d, 1)
    for chunk in labels:
        for start in range(0, len(next(iter(chunk.values()))), step):
            part = {name: column[start : start + step] for name, column in chunk.items()}
            span = slice(at, at := at + len(next(iter(part.values()))))
            if at <= n:
                yield part, values.block(ROWS, span)
    if not at:
        for start in range(0, max(n, 1), step):
            yield {}, values.block(ROWS, slice(start, min(start + step, n)))
    elif at != n:
        raise ValueError(f"There are {at:,} rows of labels for {n:,} rows of numbers. Did the input change meanwhile?")


def _write_text(draft: Path, names: Sequence[str], pieces: Pieces) -> None:
    delimiter = "\t" if extension(draft) == ".tsv" else ","
    with opened(draft, "wt", encoding="utf-8", newline="") as file:
        for index, (labels, values) in enumerate(pieces):
            if not index:
                file.write(delimiter.join(map(_cell, [*distinct(labels, names), *names])) + "\n")
            # Either form gives back the same number when it is read.
            line = delimiter.join(["%s"] * len(labels) + ["%r" if values.itemsize > 4 else "%.9g"] * len(names))
            cells = [map(_cell, column.tolist()) for column in labels.values()]
            file.writelines(line % (*texts, *row.tolist()) + "\n" for row, *texts in zip(values, *cells, strict=True))


def _cell(label: object) -> str:
    """Quoted, and marked as text if a spreadsheet would run it as a formula."""
    if not isinstance(label, str):
        return str(label)
    if label.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) and not NUMBER.fullmatch(label):
        label = "'" + label
    return '"' + label.replace('"', '""') + '"'


def _write_parquet(draft: Path, names: Sequence[str], pieces: Pieces) -> None:
    pa, pq = require("pyarrow", "io"), require("pyarrow.parquet", "io")

    def table(labels: Labels, values: Array) -> Any:
        # Empty labels are nulls, which fit a column of any type.
        tags = [pa.array(c, pa.string(), mask=c == "") if c.dtype == object else pa.array(c) for c in labels.values()]
        return pa.table([*tags, *np.ascontiguousarray(values.T)], names=distinct([*distinct(labels, names), *names]))

    tables = itertools.starmap(table, pieces)
    first = next(tables)
    with pq.ParquetWriter(draft, first.schema, use_dictionary=first.schema.names[: -len(names)]) as file:
        for part in itertools.chain([first], tables):
            file.write_table(part.cast(first.schema))
