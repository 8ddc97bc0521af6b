"""Rows of numbers, with their labels, into a file whose extension names its format."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gpupca._types import HostArray
from gpupca.files import PathLike, atomic
from gpupca.io.csv.cells import NUMBER
from gpupca.io.matrices import CHUNK_CELLS
from gpupca.io.registry import COMPRESSORS, extension, opened
from gpupca.io.table import Labels, distinct
from gpupca.sources.npy import npy_sink

Pieces = Iterator[tuple[Labels, HostArray]]
_UNEQUAL = "The labels and the numbers have different numbers of rows. Did the input change while it was read?"


def output_format(path: PathLike) -> str:
    """The extension, if it is one that can be written."""
    kind = extension(Path(path))
    compressed = Path(path).suffix.lower() in COMPRESSORS
    if kind not in ((".csv", ".tsv") if compressed else (".csv", ".tsv", ".npy", ".parquet")):
        raise ValueError(f"Cannot write {path}: end its name with .npy, .csv, .tsv, .csv.gz or .parquet.")
    return kind


def write(path: PathLike, names: Sequence[str], pieces: Iterable[HostArray], labels: Iterable[Labels] = ()) -> int:
    """Write consecutive pieces of rows, and return how many rows. The file appears only when it is whole.

    `names` head the columns, and `labels` come before them, in chunks of any length. A .npy has room for neither.
    """
    kind = output_format(path)
    rows = 0

    def counted() -> Iterator[HostArray]:
        nonlocal rows
        for piece in pieces:
            for part in np.array_split(piece, piece.size // CHUNK_CELLS + 1):
                rows += len(part)
                yield part
        if not rows:
            raise ValueError(f"The input has no rows, so there is nothing to write to {path}.")

    parts = filter(len, counted())
    if kind == ".npy":
        _write_npy(path, parts)
    else:
        with atomic(path) as draft:
            (_write_parquet if kind == ".parquet" else _write_text)(draft, names, _labelled(parts, iter(labels)))
    return rows


def _write_npy(path: PathLike, pieces: Iterator[HostArray]) -> None:
    first = next(pieces)
    with npy_sink(path, first.shape[1], first.dtype) as sink:
        for piece in itertools.chain([first], pieces):
            sink[slice(sink.rows, sink.rows + len(piece))] = piece


def _labelled(pieces: Iterator[HostArray], labels: Iterator[Labels]) -> Pieces:
    """Cut the numbers and the labels at the same rows."""
    labels = filter(_length, labels)
    chunk = next(labels, None)
    if chunk is None:
        yield from (({}, piece) for piece in pieces)
        return
    for piece in pieces:
        while len(piece):
            if chunk is None:
                raise ValueError(_UNEQUAL)
            rows = min(len(piece), _length(chunk))
            yield {name: column[:rows] for name, column in chunk.items()}, piece[:rows]
            piece = piece[rows:]
            chunk = {name: column[rows:] for name, column in chunk.items()}
            chunk = chunk if _length(chunk) else next(labels, None)
    if chunk is not None:
        raise ValueError(_UNEQUAL)


def _length(chunk: Labels) -> int:
    return len(next(iter(chunk.values())))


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
    import pyarrow as pa
    import pyarrow.parquet as pq

    def table(labels: Labels, values: HostArray) -> pa.Table:
        # Empty labels are nulls, which fit a column of any type.
        tags = [pa.array(c, pa.string(), mask=c == "") if c.dtype == object else pa.array(c) for c in labels.values()]
        return pa.table([*tags, *np.ascontiguousarray(values.T)], names=distinct([*distinct(labels, names), *names]))

    tables = itertools.starmap(table, pieces)
    first = next(tables)
    with pq.ParquetWriter(draft, first.schema, use_dictionary=first.schema.names[: -len(names)]) as file:
        for part in itertools.chain([first], tables):
            file.write_table(part.cast(first.schema))
