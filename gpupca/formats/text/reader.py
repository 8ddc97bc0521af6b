"""The rows of a text table, a block of lines at a time.

`_slowly` defines what a block means, and finds the place of any fault. pandas is several times faster on large
files, so it goes first there, and its answer is taken only when the block is plain enough to mean the same.
"""

import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpupca.backends.base import Array
from gpupca.formats.refusals import Unreadable, reading
from gpupca.formats.registry import opened
from gpupca.formats.table import Labels, Request, Table
from gpupca.formats.text import totals
from gpupca.formats.text.cells import DELIMITERS, GAPS, NUMBER, SPACES, Dialect, Row, find_decimal, find_delimiter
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
            totals.check_labels(path, rows, rows[:1], self.text)
        cell_chars = sum(map(len, lines)) / sum(len(row.cells) for row in rows)
        self.block_chars = int(CHUNK_CELLS * min(max(cell_chars / 2, 1.5), 4))
        self.quick = not whole and self.width <= PANDAS_WIDTH
        if whole:
            self.rows = len(rows)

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
        return Dialect(self.path, delimiter or find_delimiter(self.path, kept), request.decimal or ".", request.skip)

    def _head_rows(self, lines: list[str], whole: bool) -> list[Row]:
        rows: list[Row] = []
        try:
            rows.extend(self.dialect.rows(lines, 1))
        except Unreadable:
            if whole:  # Otherwise the quote may close just below the head.
                raise
        if self.request.decimal is None:
            self.dialect = replace(self.dialect, decimal=find_decimal(self.dialect, rows))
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

    def _frame(self, block: Block, **options: Any) -> Any:
        """The block as pandas reads it, or None where that might differ from `_rows`."""
        text, skip = block.text, self.dialect.skip
        if not self.quick or "\0" in text or ("#" in text and (text[0] == "#" or "\n#" in text)):
            return None
        if any(block.first <= line < block.first + block.length for line in skip):
            return None
        import pandas as pd

        separator = r"\s+" if self.dialect.delimiter == SPACES else self.dialect.delimiter
        options |= {"header": None, "keep_default_na": False, "skipinitialspace": " " in text, "low_memory": False}
        try:
            return pd.read_csv(io.BytesIO(text.encode()), sep=separator, decimal=self.dialect.decimal, **options)
        except ValueError:
            return None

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

    def _quickly(self, block: Block, positions: Positions) -> Array | None:
        frame = self._frame(block, na_values=GAPS)
        if frame is None or not self._is_rectangular(block.text, frame):
            return None
        chosen = frame.iloc[:, positions]
        if any(dtype.kind not in "iuf" for dtype in chosen.dtypes):
            return None
        values = chosen.to_numpy(np.float64)
        return None if np.isnan(values[np.isnan(values[:, 0])]).all(axis=1).any() else values  # an empty row?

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
        if NUMBER.fullmatch(cell):
            advice += f" The decimal mark is taken to be {self.dialect.decimal!r}; set it with --decimal."
        elif row.line == self.start and not self.names:
            advice += " If the line is a header, say --header."
        return Unreadable(
            f"{self.path}, line {row.line:,}, {column}: {cell[:60]!r} is not a number. {advice} If the line holds "
            f"units or notes, say --skip {row.line}. If the column is no feature, name it in --labels or --drop."
        )

    def matrix(self, positions: Positions | None) -> Matrix:
        return Chunks(lambda: self._chunks(self.spelled_out(positions)))

    def _chunks(self, positions: Positions) -> Iterator[Array]:
        def parse(block: Block) -> tuple[Block, Array]:
            values = self._quickly(block, positions)
            return block, self._slowly(block, positions) if values is None else values

        parsed = ahead(parse, self._blocks()) if self.quick else map(parse, self._blocks())
        filled = ((block, values) for block, values in parsed if len(values))
        sums, rows = np.zeros(len(positions)), 0
        # The last block is checked before it is given out, so that totals are named ahead of any gap in them.
        for (block, values), following in itertools.pairwise(itertools.chain(filled, [(None, None)])):
            assert block is not None and values is not None
            rows += len(values)
            with np.errstate(invalid="ignore", over="ignore"):
                total = values.sum(axis=0)
                sums += np.nansum(values, axis=0) if np.isnan(total).any() else total
            if following[0] is None and not self.request.keep_totals:
                self._check_end(block, values[-1], sums, rows)
            yield values
        self.rows = rows

    def _check_end(self, block: Block, last: Array, sums: Array, rows: int) -> None:
        lines = block.text.split("\n")
        cut = 0 if '"' in block.text else max(len(lines) - 500, 0)  # A line may be inside quotes.
        tail = list(self.dialect.rows(lines[cut:], block.first + cut)) or list(self._rows(block))
        totals.check_labels(self.path, tail, tail[-4:], self.text)
        if rows > 3:
            totals.check_sums(self.path, tail[-1].line, last, sums)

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
