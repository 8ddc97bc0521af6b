"""Parquet: a table of numeric columns, or one list column of embeddings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupca._types import HostArray
from gpupca.errors import Hint, Message
from gpupca.io.errors import ReadError, choose_key, listed, reading
from gpupca.io.matrices import CHUNK_CELLS, Chunks, Matrix, Positions, chunk_cells, pick, spill
from gpupca.io.table import LABEL_ROWS, ROW_NAMES, Labels, ReadOptions, Table, clean_name, is_identifier
from gpupca.sources.base import ROWS, Blocking
from gpupca.sources.integers import at_risk, check_digits
from gpupca.sources.shards import check_conversion

Groups = list[int] | None  # of rows; None for all

KIND = "Parquet"
OPEN_BYTES = 2**26  # that Arrow may hold open at once
COLUMN_BYTES = 3 * 2**20  # the most that it holds open for one column
_BUFFER_BYTES = 2**22  # for all columns together
_MIN_BATCH_ROWS = 256


def read(path: Path, options: ReadOptions) -> Table:
    with pq.ParquetFile(path) as file:
        schema = file.schema_arrow
        rows = file.metadata.num_rows
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise ReadError(f"{path} has several columns named {repeated[0]!r}. Give each column its own name.")
    table = _table(path, options, schema, rows)
    if partitions := [name.partition("=")[0] for name in path.parent.parts if "=" in name]:
        table.notes = [*table.notes, f"left out, as only the folders' names hold them: {listed(partitions)}"]
    return table


def _table(path: Path, options: ReadOptions, schema: pa.Schema, rows: int) -> Table:
    lists = [f.name for f in schema if _is_list(f.type) and _is_number(f.type.value_type)]
    if options.key is not None and options.key not in lists:
        offer = choose_key(listed(lists)) if lists else Message(" Choose columns with ", Hint("columns"), ".")
        raise ReadError(f"{path} has no list column of numbers named {options.key!r}.", offer)
    if options.key is None and (not lists or set(map(str, options.columns or ())) & set(schema.names)):
        return Columns(path, schema, rows)
    if options.key is None and len(lists) > 1:
        raise ReadError(f"{path} holds several list columns.", choose_key(listed(lists)))
    return Embeddings(path, schema, rows, options.key or lists[0])


class ParquetTable(Table):
    def __init__(self, path: Path, schema: pa.Schema, rows: int) -> None:
        self.path = path
        self.rows = rows
        self.scalars = [field for field in schema if not pa.types.is_nested(field.type)]
        self.first_scalar = 0  # its position among the table's columns

    def batches(self, fields: Sequence[str], rows: int, groups: Groups = None) -> Iterator[pa.RecordBatch]:
        # Without a buffer size, Arrow holds each column of a whole row group in memory.
        buffer = min(max(_BUFFER_BYTES // len(fields), 2**12), 2**20)
        with reading(self.path, KIND), pq.ParquetFile(self.path, buffer_size=buffer, pre_buffer=False) as file:
            yield from file.iter_batches(batch_size=rows, row_groups=groups, columns=list(fields))

    def labels(self, positions: Sequence[int]) -> Iterator[Labels]:
        if min(positions) < self.first_scalar:
            raise ReadError(f"An entry of the list column in {self.path} cannot be a label. Use ", Hint("drop"), ".")
        stored = [self.scalars[position - self.first_scalar].name for position in positions]
        fields = dict(zip(self.label_names(positions), stored, strict=True))
        for batch in self.batches(stored, LABEL_ROWS // 4):
            yield {name: _label(batch.column(field)) for name, field in fields.items()}


class Columns(ParquetTable):
    kind = "Parquet columns"

    def __init__(self, path: Path, schema: pa.Schema, rows: int) -> None:
        super().__init__(path, schema, rows)
        self.width = len(self.scalars)
        self.names = [_column_name(field.name) for field in self.scalars]
        pandas = schema.pandas_metadata or {}
        categories = [c.get("field_name") for c in pandas.get("columns", []) if c.get("pandas_type") == "categorical"]
        tags = [*pandas.get("index_columns", []), *categories]
        self.text = [
            position
            for position, field in enumerate(self.scalars)
            if not _is_number(field.type) or field.name in tags or is_identifier(field.name)
        ]
        if len(self.text) == self.width:
            raise ReadError(f"{path} has no column of numbers. Its columns are {listed(schema.names)}.")
        if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
            self.notes = [f"left out, as they are nested: {listed(nested)}"]

    def matrix(self, positions: Positions | None) -> Matrix:
        types = {self.scalars[at].name: self.scalars[at].type for at in self.or_all(positions).tolist()}
        for field, kind in types.items():
            if not (_is_number(kind) or pa.types.is_boolean(kind)):
                raise ReadError(f"Column {field!r} of {self.path} holds {kind}, not numbers.")
        # Any column may have missing values, so integers become floats that hold them.
        wide = any(kind.bit_width > (32 if pa.types.is_floating(kind) else 16) for kind in types.values())
        return Chunks(lambda spare: self._chunks(list(types), pa.float64() if wide else pa.float32(), spare))

    def _chunks(self, fields: list[str], kind: pa.DataType, spare: float) -> Iterator[HostArray]:
        with reading(self.path, KIND), pq.ParquetFile(self.path) as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        # Arrow keeps a page and a dictionary open for each column. Where those are too many, a row group is
        # unpacked a few columns at a time, through temporary files.
        group_bytes = max((group.total_byte_size for group in groups), default=0)
        room = max(min(OPEN_BYTES, max(spare, 2 * COLUMN_BYTES) if spare else OPEN_BYTES), spare / 2)
        cells = chunk_cells(spare / 2)  # Arrow holds a copy too.
        band = max(int(room / min(2 * group_bytes / self.width + 1, COLUMN_BYTES)), 1)
        if len(fields) <= band:
            # Several chunks are in flight at once, and larger ones cost less for each row.
            yield from self._blocks(fields, kind, int(min(max(spare / 128, cells), 4 * CHUNK_CELLS)))
            return
        bands = [fields[at : at + band] for at in range(0, len(fields), band)]
        for index, rows in ((index, group.num_rows) for index, group in enumerate(groups) if group.num_rows):
            parts = [spill(self._blocks(names, kind, cells, [index])) for names in bands]
            for span in Blocking(ROWS, max(cells // len(fields), 1)).spans(rows):
                yield self._joined([part.block(ROWS, span) for part in parts])
            del parts

    def _joined(self, bands: list[HostArray]) -> HostArray:
        for band in bands:
            check_conversion(str(self.path), band, np.result_type(*bands))
        return np.hstack(bands)

    def _blocks(self, fields: list[str], kind: pa.DataType, cells: int, groups: Groups = None) -> Iterator[HostArray]:
        schema = pa.schema([(field, kind) for field in fields])
        for batch in self.batches(fields, max(cells // len(fields), _MIN_BATCH_ROWS), groups):
            batch = batch.select(fields)
            floats = batch if batch.schema.types == schema.types else batch.cast(schema, safe=False)
            block = floats.to_tensor(null_to_nan=True, row_major=True).to_numpy()
            yield block if floats is batch else self._unrounded(batch, block)

    def _unrounded(self, batch: pa.RecordBatch, block: HostArray) -> HostArray:
        """The floats; or where they have lost digits, the integers if every column holds only those."""
        risky = [column for column in at_risk(block) if not pa.types.is_floating(batch.schema.types[column])]
        if risky and all(pa.types.is_integer(column.type) and not column.null_count for column in batch):
            for kind in pa.int64(), pa.uint64():
                with suppress(pa.ArrowInvalid):  # out of its range
                    return np.column_stack([np.from_dlpack(column.cast(kind)) for column in batch])
        for column in risky:
            _check_exact(self.path, batch.schema.names[column], batch.column(column))
        return block


class Embeddings(ParquetTable):
    def __init__(self, path: Path, schema: pa.Schema, rows: int, key: str) -> None:
        super().__init__(path, schema, rows)
        self.key = key
        self.kind = f"list column {key} in Parquet"
        lengths = (len(cell) for batch in self.batches([key], 16) for cell in batch.column(0) if cell.is_valid)
        self.width = next(lengths, 0)
        if not self.width:
            raise ReadError(f"Column {key!r} of {path} starts with no numbers.")
        self.first_scalar = self.width
        self.extras = [_column_name(field.name) for field in self.scalars]

    def matrix(self, positions: Positions | None) -> Matrix:
        whole = Chunks(self._chunks)
        return whole if positions is None else pick(whole, positions)

    def _chunks(self, spare: float) -> Iterator[HostArray]:
        at = 0
        for batch in self.batches([self.key], max(chunk_cells(spare) // self.width, 1)):
            column = batch.column(0)
            lengths = _numbers(column.value_lengths())
            present = ~np.isnan(lengths)
            if (ragged := np.flatnonzero(present & (lengths != self.width))).size:
                raise ReadError(
                    f"Column {self.key!r} of {self.path} is ragged: row {at + ragged[0] + 1:,} has "
                    f"{int(lengths[ragged[0]]):,} numbers, and the first has {self.width:,}. PCA needs equal lengths."
                )
            flat = column.flatten()
            block = _numbers(flat).reshape(-1, self.width)
            if not pa.types.is_floating(flat.type) and (column.null_count or block.dtype.kind == "f"):
                for entry in at_risk(block.astype(np.float64)):
                    _check_exact(self.path, self.key, flat[entry :: self.width])
            if column.null_count:
                values = block
                block = np.full((len(column), self.width), np.nan, np.result_type(values, np.float32))
                block[present] = values
            at += len(column)
            yield block


def _check_exact(path: Path, name: str, column: pa.Array) -> None:
    integers = np.array([int(value) for value in column.drop_null().to_pylist()], object)
    check_digits(integers[:, None], f"{name!r} of {path}")


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _column_name(name: str) -> str:
    return ROW_NAMES if name == "__index_level_0__" else clean_name(name)


def _numbers(column: pa.Array) -> HostArray:
    column = column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column
    # `to_numpy` imports pandas, which costs more time and memory than a small file does.
    return column.to_numpy(zero_copy_only=False) if column.null_count else np.from_dlpack(column)


def _label(column: pa.Array) -> HostArray:
    if pa.types.is_floating(column.type) or (pa.types.is_integer(column.type) and not column.null_count):
        return _numbers(column)
    return np.array(["" if value is None else str(value) for value in column.to_pylist()], object)
