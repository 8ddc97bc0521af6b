"""The rows of a text table, a block of lines at a time.

`_slowly` defines what a block means, and finds the place of any fault. pandas, or NumPy on very wide tables, is several
times faster on large files, so it goes first there. Its answer is taken only where the block must mean the same.
"""

import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpupca.backends.base import Array
from gpupca.formats.refusals import Unreadable, reading
from gpupca.formats.registry import opened
from gpupca.formats.table import Labels, Request, Table
from gpupca.formats.text import totals
from gpupca.formats.text.cells import (
    DELIMITERS,
    GAPS,
    GROUPED,
    NUMBER,
    SPACES,
    Dialect,
    Row,
    find_delimiter,
    with_decimal,
)
from gpupca.formats.text.layout import find_layout
from gpupca.formats.views import CHUNK_CELLS, Chunks, Matrix, Positions, ahead

KIND = "a text table"
HEAD_LINES, HEAD_CHARS = 2_000, 2**19  # how much the layout is judged from
PANDAS_WIDTH = 4_096  # beyond it, pandas' cost for each column outweighs its speed


@dataclass(frozen=True)
class Block:
    first: int  # the number of its first line
    length: int  # in lines
    text: str


class TextTable(Table):
    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.request = path, request
        lines, whole = self._head()
        self.dialect = self._dialect(lines)
        rows = self._head_rows(lines, whole)
        comments = [
            Row(n, self.dialect.split(line.lstrip("# ")))
            for n, line in enumerate(lines, 1)
            if line[:1] == "#" and n not in request.skip
        ]
        layout = find_layout(self.dialect, rows, comments, request.header)
        self.start, self.width, self.names, self.text = layout.start, layout.width, layout.names, layout.text
        self.notes = layout.notes
        delimiter = DELIMITERS.get(self.dialect.delimiter, repr(self.dialect.delimiter))
        self.kind = f"text separated by {delimiter}" + ", with decimal commas" * (self.dialect.decimal == ",")
        rows = [row for row in rows if row.line >= self.start]
        if not request.keep_totals:
            totals.check_labels(path, rows, rows[:1] + rows[-6:] * whole, self.text)
            self._check_subtotals(rows)
        cell_chars = sum(map(len, lines)) / sum(len(row.cells) for row in rows)
        self.block_chars = int(CHUNK_CELLS * min(max(cell_chars / 2, 1.5), 4))
        self.whole = whole
        if whole:
            self.rows = len(rows)

    def _check_subtotals(self, rows: Sequence[Row]) -> None:
        columns = [column for column in range(min(self.width, 200)) if column not in self.text]
        full = [row for row in rows if len(row.cells) >= self.width]
        values = [self.dialect.numbers([row.cells[column] for column in columns])[0] for row in full]
        totals.check_subtotals(self.path, [row.line for row in full], np.reshape(values, (len(full), len(columns))))

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        encoding = self.request.encoding or "utf-8-sig"
        with reading(self.path, KIND), opened(self.path, "rt", encoding=encoding) as file:
            try:
                yield file
            except UnicodeError as error:
                raise Unreadable(
                    f"{self.path} is not {self.request.encoding or 'UTF-8'} text. If it is a table, name its encoding, "
                    "as in --encoding cp1252 or --encoding utf-16, or save it as UTF-8."
                ) from error

    def _head(self) -> tuple[list[str], bool]:
        """The first lines, and whether they are all. However long they are, there are several."""
        lines: list[str] = []
        chars = beyond = 0
        with self._open() as file:
            for line in file:
                if (len(lines) >= HEAD_LINES and lines[-1][:1] != "#") or beyond > 4:
                    return lines, False
                lines.append(line.removesuffix("\n"))
                chars += len(line) * (line[0] != "#")
                beyond += chars > HEAD_CHARS
        return lines, True

    def _dialect(self, lines: list[str]) -> Dialect:
        request = self.request
        delimiter = {"tab": "\t", "\\t": "\t", "space": SPACES}.get(request.delimiter or "", request.delimiter)
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise Unreadable(f"Give --delimiter one character, 'tab' or 'space', not {delimiter!r}.")
        if request.decimal not in (None, ".", ","):
            raise Unreadable(f"Give --decimal a point or a comma, not {request.decimal!r}.")
        kept = [line for n, line in enumerate(lines, 1) if n not in request.skip]
        delimiter = delimiter or find_delimiter(self.path, kept)
        return Dialect(self.path, delimiter, request.decimal or ".", request.skip, request.decimal is not None)

    def _head_rows(self, lines: list[str], whole: bool) -> list[Row]:
        rows: list[Row] = []
        try:
            rows.extend(self.dialect.rows(lines, 1))
        except Unreadable:
            if whole:  # Otherwise the quote may close just below the head.
                raise
        if self.request.decimal is None:
            self.dialect = with_decimal(self.dialect, rows)
        return rows

    def _blocks(self) -> Iterator[Block]:
        with self._open() as file:
            for _ in range(self.start - 1):
                file.readline()
            first = self.start
            while text := file.read(self.block_chars):
                parts = [text, file.readline()]
                # End outside quotes. A lone one, as in 5" disk, has no partner to wait for.
                quotes = sum(part.count('"') for part in parts if '"' in part)
                while quotes % 2 and len(parts) < 200 and (line := file.readline()):
                    parts.append(line)
                    quotes += line.count('"')
                text = "".join(parts)
                length = text.count("\n") + (text[-1] != "\n")
                yield Block(first, length, text)
                first += length

    def _rows(self, block: Block) -> Iterator[Row]:
        with reading(self.path, KIND):
            for row in self.dialect.rows(block.text.split("\n"), block.first):
                if len(row.cells) < self.width or any(map(str.strip, row.cells[self.width :])):
                    raise Unreadable(
                        f"{self.path}, line {row.line:,} ({row.cells[0][:40]!r}) has {len(row.cells):,} cells, but the "
                        f"table has {self.width:,}. Mend the line, or leave it out with --skip {row.line}."
                    )
                yield row

    def _is_plain(self, block: Block) -> bool:
        """Whether to give it to a library: the file is large, and no line of the block is to be left out."""
        text = block.text
        if self.whole or text[0] == "\ufeff" or "\0" in text or ("#" in text and (text[0] == "#" or "\n#" in text)):
            return False
        return not any(block.first <= line < block.first + block.length for line in self.dialect.skip)

    def _frame(self, block: Block, **options: Any) -> Any:
        """The block as pandas reads it, or None where that might differ from `_rows`."""
        text = block.text
        if self.width > PANDAS_WIDTH or not self._is_plain(block):
            return None
        import pandas as pd

        separator = r"\s+" if self.dialect.delimiter == SPACES else self.dialect.delimiter
        options |= {"header": None, "keep_default_na": False, "skipinitialspace": " " in text, "low_memory": False}
        try:
            frame = pd.read_csv(io.BytesIO(text.encode()), sep=separator, decimal=self.dialect.decimal, **options)
        except (ValueError, OverflowError):
            return None
        return None if len(frame) < block.length and '"' in text else frame  # A quote may have taken in some rows.

    def _is_rectangular(self, text: str, frame: Any) -> bool:
        """pandas fills a short row with gaps, and reads an extra cell of NA as it does a trailing separator."""
        delimiter, (rows, width) = self.dialect.delimiter, frame.shape
        if width < self.width or frame.iloc[:, self.width :].notna().any(axis=None):
            return False
        if width > self.width and (delimiter == SPACES or text.count(delimiter * (width - self.width) + "\n") < rows):
            return False
        if frame.iloc[:, self.width - 1].notna().all():
            return True
        return bool(delimiter != SPACES and '"' not in text and text.count(delimiter) == rows * (width - 1))

    def _with_pandas(self, block: Block, positions: Positions) -> Array | None:
        frame = self._frame(block, na_values=GAPS)
        if frame is None or not self._is_rectangular(block.text, frame):
            return None
        chosen = frame.iloc[:, positions]
        if any(dtype.kind not in "iuf" for dtype in chosen.dtypes):
            return None
        values = chosen.to_numpy(np.float64)
        return None if np.isnan(values[np.isnan(values[:, 0])]).all(axis=1).any() else values  # an empty row?

    def _with_numpy(self, block: Block, positions: Positions) -> Array | None:
        """It knows no gaps but NaN, and no decimal commas."""
        if self.dialect.decimal != "." or not self._is_plain(block) or block.text.isspace():
            return None
        delimiter = None if self.dialect.delimiter == SPACES else self.dialect.delimiter
        labels: Any = {column: len for column in self.text if column not in positions}  # Any number will do.
        lines = block.text.split("\n")
        try:
            values = np.loadtxt(lines, delimiter=delimiter, converters=labels, comments=None, quotechar='"', ndmin=2)
        except ValueError:
            return None
        return values.take(positions, axis=1) if values.shape == (block.length, self.width) else None

    def _slowly(self, block: Block, positions: Positions) -> Array:
        values, count = np.empty((block.length, len(positions))), 0
        take = itemgetter(*positions.tolist(), 0)  # With the extra cell, it gives a tuple for one column too.
        for count, row in enumerate(self._rows(block), 1):
            values[count - 1], words = self.dialect.numbers(take(row.cells)[:-1])
            if words:
                raise self._stray(row, int(positions[words[0]]))
        return values[:count]

    def _stray(self, row: Row, position: int) -> Unreadable:
        cell = row.cells[position].strip()
        column = f"column {position + 1}" + (f" ({self.names[position]})" if self.names else "")
        advice = "Mend the cell, or write NA for a gap."
        if mark := next((mark for mark, grouped in GROUPED.items() if grouped.fullmatch(cell)), None):
            advice += f" If it has a separator of thousands, say --decimal {mark} to name the other mark."
        elif NUMBER.fullmatch(cell):
            advice += f" The decimal mark is taken to be {self.dialect.decimal!r}; set it with --decimal."
        elif row.line == self.start and not self.names:
            advice += " If the line is a header, say --header."
        return Unreadable(
            f"{self.path}, line {row.line:,}, {column}: {cell[:60]!r} is not a number. {advice} If the line holds "
            f"units or notes, say --skip {row.line}. If the column is no feature, name it in --labels or --drop."
        )

    def matrix(self, positions: Positions | None) -> Matrix:
        return Chunks(lambda _: self._chunks(self.spelled_out(positions)))

    def _chunks(self, positions: Positions) -> Iterator[Array]:
        wide, checked = self.width > PANDAS_WIDTH, not self.request.keep_totals

        def parse(block: Block) -> tuple[Block, Array]:
            if checked and self.text and totals.may_be_labelled(block.text):
                totals.check_labels(self.path, list(self._rows(block)), (), self.text)
            values = (self._with_numpy if wide else self._with_pandas)(block, positions)
            return block, self._slowly(block, positions) if values is None else values

        # Only pandas lets other threads run.
        parsed = map(parse, self._blocks()) if wide or self.whole else ahead(parse, self._blocks())
        filled = ((block, values) for block, values in parsed if len(values))
        sums, rows, top = np.zeros(len(positions)), 0, None
        # The last block is checked before it is given out, so that totals are named ahead of any gap in them.
        for (block, values), following in itertools.pairwise(itertools.chain(filled, [(None, None)])):
            assert block is not None and values is not None
            rows, top = rows + len(values), values[0].copy() if top is None else top
            with np.errstate(invalid="ignore", over="ignore"):
                total = values.sum(axis=0)
                sums += np.nansum(values, axis=0) if np.isnan(total).any() else total
            if following[0] is None and checked:
                self._check_ends(block, top, values[-1], sums, rows)
            yield values
        self.rows = rows

    def _check_ends(self, block: Block, top: Array, last: Array, sums: Array, rows: int) -> None:
        lines = block.text.split("\n")
        cut = 0 if '"' in block.text else max(len(lines) - 500, 0)  # A line may be inside quotes.
        tail = list(self.dialect.rows(lines[cut:], block.first + cut)) or list(self._rows(block))
        totals.check_labels(self.path, tail, tail[-6:], self.text)
        if rows > 3:
            totals.check_sum(self.path, tail[-1].line, last, sums)
            totals.check_sum(self.path, self.start, top, sums)

    def labels(self, positions: Sequence[int]) -> Iterator[Labels]:
        names, rows = self.label_names(positions), 0
        for block in self._blocks():
            frame = self._frame(block, usecols=list(positions), dtype=object, na_filter=False)
            columns = [] if frame is None else [[cell.strip() for cell in frame[p].tolist()] for p in positions]
            if frame is None or not all(map(any, zip(*columns, strict=True))):  # an empty row?
                cells = [[row.cells[position].strip() for position in positions] for row in self._rows(block)]
                columns = [[row[i] for row in cells] for i in range(len(positions))]
            rows += len(columns[0])
            yield {name: np.array(column, object) for name, column in zip(names, columns, strict=True)}
        self.rows = rows

    def count(self) -> int:
        if self.rows is None:
            self.rows = sum(len(column) for chunk in self.labels([0]) for column in chunk.values())
        return self.rows
