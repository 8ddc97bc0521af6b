"""The rows of a text table, a block of lines at a time.

`_with_python` defines what a block means, and finds the place of any fault. Arrow, or NumPy on very wide or aligned
tables, is several times faster on large files, so it goes first there. Its answer is taken only where the block must
mean the same. All three round each number to the nearest float64.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpupca._types import HostArray
from gpupca.errors import Hint, Message
from gpupca.io.csv import cells as syntax
from gpupca.io.csv import lines as text_lines
from gpupca.io.csv import totals
from gpupca.io.csv.cells import GROUPED, MISSING, NUMBER, SPACES, Dialect, Row, may_end_in_quotes
from gpupca.io.csv.layout import find_layout
from gpupca.io.csv.lines import Block, Omitted
from gpupca.io.errors import ReadError, reading, warn_left_out
from gpupca.io.matrices import SMALL_BUFFER, Chunks, Matrix, Positions, chunk_cells, map_ahead
from gpupca.io.registry import opened
from gpupca.io.table import Labels, ReadOptions, Table
from gpupca.sources.integers import at_risk, rounding_refusal

KIND = "a text table"
HEAD_LINES = 2_000  # that the layout is judged from
HEAD_CHARS = 2**19
_TAIL_LINES = 500  # that are searched for totals
_TAIL_ROWS = 6  # that may be labelled Mean or the like
_SUBTOTAL_COLUMNS = 200  # that are searched for subtotals
ARROW_WIDTH = 4_096  # beyond it, Arrow's cost for each column outweighs its speed
INTEGER = re.compile(r"\s*[-+]?\d{1,20}\s*")


class TextTable(Table):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.options = options
        with self._open() as file:
            lines, whole = text_lines.head(file, path, HEAD_LINES, HEAD_CHARS)
        self.dialect = self._dialect(lines)
        left_out: dict[int, str] = {}
        rows = self._head_rows(lines, whole, left_out)
        comments = [
            Row(n, self.dialect.split(line.lstrip("# ")))
            for n, line in enumerate(lines, 1)
            if line[:1] == "#" and n not in options.skip
        ]
        layout = find_layout(self.dialect, rows, comments, options.header, whole)
        self.start = layout.start
        self.width = layout.width
        self.names = layout.names
        self.text = layout.text
        self.notes = layout.notes
        self._above = {n: line for n, line in left_out.items() if layout.header < n < self.start}
        omitted = self._omitted()
        omitted.add({n: line for n, line in left_out.items() if n > self.start})
        self.left_out = omitted.notes()
        delimiter = syntax.DELIMITERS.get(self.dialect.delimiter, repr(self.dialect.delimiter))
        self.kind = f"text separated by {delimiter}" + ", with decimal commas" * (self.dialect.decimal == ",")
        rows = [row for row in rows if row.line >= self.start]
        if not options.keep_totals:
            totals.check_labels(path, rows, rows[:1] + rows[-_TAIL_ROWS:] * whole, self.text)
            self._check_subtotals(rows)
        cell_chars = sum(map(len, lines)) / sum(len(row.cells) for row in rows)  # It sets the size of a block.
        self._cell_chars = min(max(cell_chars / 2, 1.5), 4)
        self._fits_head = whole
        if whole:
            self.rows = len(rows)

    def _check_subtotals(self, rows: Sequence[Row]) -> None:
        columns = [column for column in range(min(self.width, _SUBTOTAL_COLUMNS)) if column not in self.text]
        full = [row for row in rows if len(row.cells) >= self.width]
        values = [self.dialect.numbers([row.cells[column] for column in columns])[0] for row in full]
        totals.check_subtotals(self.path, [row.line for row in full], np.reshape(values, (len(full), len(columns))))

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        encoding = self.options.encoding or "utf-8-sig"
        with reading(self.path, KIND), opened(self.path, "rt", encoding=encoding) as file:
            try:
                yield file
            except UnicodeError as error:
                problem = f"{self.path} is not {self.options.encoding or 'UTF-8'} text. If it is a table, "
                examples = Message(Hint("encoding", "cp1252"), " or ", Hint("encoding", "utf-16"))
                raise ReadError(problem, "name its encoding, as in ", examples, ", or save it as UTF-8.") from error

    def _dialect(self, lines: list[str]) -> Dialect:
        options = self.options
        delimiter = {"tab": "\t", "\\t": "\t", "space": SPACES}.get(options.delimiter or "", options.delimiter)
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ReadError("Give ", Hint("delimiter"), f" one character, 'tab' or 'space', not {delimiter!r}.")
        if options.decimal not in (None, ".", ","):
            raise ReadError("Give ", Hint("decimal"), f" a point or a comma, not {options.decimal!r}.")
        kept = [line for n, line in enumerate(lines, 1) if n not in options.skip]
        delimiter = delimiter or syntax.find_delimiter(self.path, kept)
        dialect = Dialect(self.path, delimiter, options.decimal or ".", options.skip, options.decimal is not None)
        return syntax.with_labels(dialect, kept)

    def _head_rows(self, lines: list[str], whole: bool, left_out: dict[int, str]) -> list[Row]:
        rows: list[Row] = []
        try:
            rows.extend(self.dialect.rows(lines, 1, left_out))
        except ReadError:
            if whole:  # Otherwise the quote may close just below the head.
                raise
        if self.options.decimal is None:
            self.dialect = syntax.with_decimal(self.dialect, rows)
        return rows

    def _omitted(self) -> Omitted:
        omitted = Omitted(self.dialect, max(self.width - len(self.text), 1), self.start)
        omitted.add(self._above)
        return omitted

    def _blocks(self, cells: int) -> Iterator[Block]:
        with self._open() as file:
            yield from text_lines.blocks(file, self.dialect, self.start, int(cells * self._cell_chars))

    def _rows(self, block: Block) -> Iterator[Row]:
        with reading(self.path, KIND):
            for row in self.dialect.rows(block.text.removesuffix("\n").split("\n"), block.first, block.left_out):
                if len(row.cells) < self.width or any(map(str.strip, row.cells[self.width :])):
                    raise ReadError(
                        f"{self.path}, line {row.line:,} ({row.cells[0][:40]!r}) has {len(row.cells):,} cells, but the "
                        f"table has {self.width:,}. ",
                        Message("Fix the line, or leave it out with ", Hint("skip", row.line), "."),
                    )
                yield row

    def _is_plain(self, block: Block) -> bool:
        """Whether to give it to a library: the file is large, and no line of the block is to be left out."""
        text = block.text
        if self._fits_head or text[0] in "\ufeff#" or "\0" in text or ("#" in text and "\n#" in text):
            return False
        return not any(block.first <= line < block.first + block.length for line in self.dialect.skip)

    def _columns(self, block: Block, positions: Sequence[int], kind: str) -> Any:
        """Those columns as Arrow reads them, in one record batch; or None where that might differ from `_rows`."""
        text = block.text.removesuffix("\n") + "\n"
        delimiter = self.dialect.delimiter
        if self.width > ARROW_WIDTH or not self._is_plain(block) or may_end_in_quotes(text, delimiter):
            return None
        if delimiter == SPACES:
            if text[0] == " " or any(run in text for run in ("  ", "\t", "\n ", " \n")):
                return None
        elif '"' in text and re.search(rf'"(?<= ")(?<![^ \n{re.escape(delimiter)}] ")', text):
            return None  # Arrow takes a quote after a space for text.
        if (trailing := len(self.dialect.split(text[: text.index("\n")])) - self.width) > 0:
            text = text.replace(delimiter * trailing + "\n", "\n")
        import pyarrow as pa
        from pyarrow import csv

        data = text.encode()
        every = list(map(str, range(self.width)))
        names = list(map(str, positions))
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=every),
                csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(names, kind),
                    include_columns=names,
                    null_values=[pad + word for word in MISSING for pad in ("", " ")],
                    decimal_point=self.dialect.decimal,
                ),
                pa.system_memory_pool(),  # The default one keeps tens of megabytes for each thread.
            )
        except ValueError:
            return None
        # With fewer rows than lines, one is blank or a quote has taken some in.
        return table.combine_chunks().to_batches()[0] if table.num_rows == block.length else None

    def _with_arrow(self, block: Block, positions: Positions) -> HostArray | None:
        batch = self._columns(block, positions.tolist(), "float64")
        if batch is None:
            return None
        import pyarrow as pa

        values = batch.to_tensor(null_to_nan=True, memory_pool=pa.system_memory_pool()).to_numpy()
        return None if np.isnan(values[np.isnan(values[:, 0])]).all(axis=1).any() else values  # an empty row?

    def _with_numpy(self, block: Block, positions: Positions) -> HostArray | None:
        """`loadtxt` reads no missing value but NaN, and no decimal commas."""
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

    def _with_python(self, block: Block, positions: Positions) -> HostArray:
        values = np.empty((block.length, len(positions)))
        count = 0
        take = itemgetter(*positions.tolist(), 0)  # With the extra cell, it gives a tuple for one column too.
        for count, row in enumerate(self._rows(block), 1):
            values[count - 1], words = self.dialect.numbers(take(row.cells)[:-1])
            if words:
                raise self._not_a_number(row, int(positions[words[0]]))
        return values[:count]

    def _values(self, block: Block, positions: Positions) -> HostArray:
        values = self._with_arrow(block, positions)
        if values is None:
            values = self._with_numpy(block, positions)
        if values is None:
            values = self._with_python(block, positions)
        risky = at_risk(values)
        return self._integers(block, positions, values, risky) if risky else values

    def _integers(self, block: Block, positions: Positions, values: HostArray, risky: Sequence[int]) -> HostArray:
        """With every digit, if all the cells are integers. If not, the floats will do unless they have lost some."""
        rows = list(self._rows(block))
        cells = [[row.cells[position] for position in positions.tolist()] for row in rows]
        if all(map(INTEGER.fullmatch, itertools.chain(*cells))):
            for dtype in np.int64, np.uint64:
                with suppress(OverflowError):
                    return np.array([list(map(int, row)) for row in cells], dtype)
        for (at, row), column in itertools.product(enumerate(rows), risky):
            digits = re.sub(r"[\s'\u2019]|[.,](?=\d{3}\b)|[.,]0*$", "", cells[at][column]).replace("\u2212", "-")
            if INTEGER.fullmatch(digits) and int(digits) != float(digits) == values[at, column]:
                place = f"{self.path}, line {row.line:,}, column {positions[column] + 1}"
                raise ReadError(rounding_refusal(place, int(digits)))
        return values

    def _not_a_number(self, row: Row, position: int) -> ReadError:
        cell = row.cells[position].strip()
        column = f"column {position + 1}" + (f" ({self.names[position]})" if self.names else "")
        advice = Message()
        if mark := next((mark for mark, grouped in GROUPED.items() if grouped.fullmatch(cell)), None):
            decimal = Hint("decimal", mark)
            advice = Message(" If it has a separator of thousands, say ", decimal, " to name the other mark.")
        elif NUMBER.fullmatch(cell):
            taken = f" The decimal mark is taken to be {self.dialect.decimal!r}"
            advice = Message(taken, "; set it with ", Hint("decimal"), ".")
        elif row.line == self.start and not self.names:
            advice = Message(" If the line is a header, say ", Hint("header", True), ".")
        return ReadError(
            f"{self.path}, line {row.line:,}, {column}: {cell[:60]!r} is not a number.",
            Message(" Fix the cell, or write NA for a missing value.", advice),
            Message(" If the line holds units or notes, say ", Hint("skip", row.line), "."),
            Message(" If the column is no feature, name it in ", Hint("labels"), " or ", Hint("drop"), "."),
        )

    def matrix(self, positions: Positions | None) -> Matrix:
        # Twice as many blocks are in flight as for other files, each both as text and as numbers.
        return Chunks(lambda spare: self._chunks(self.or_all(positions), chunk_cells(spare / 4)))

    def _chunks(self, positions: Positions, cells: int) -> Iterator[HostArray]:
        checked = not self.options.keep_totals
        omitted = self._omitted()

        def parse(block: Block) -> tuple[Block, HostArray]:
            if checked and self.text and totals.may_be_labelled(block.text):
                totals.check_labels(self.path, list(self._rows(block)), (), self.text)
            return block, self._values(block, positions)

        def filled() -> Iterator[tuple[Block, HostArray]]:
            threaded = self.width <= ARROW_WIDTH and not self._fits_head  # Only Arrow lets other threads run.
            for block, values in (map_ahead if threaded else map)(parse, self._blocks(cells)):
                omitted.add(block.left_out)
                if len(values):
                    yield block, values

        sums = np.zeros(len(positions))
        rows = 0
        top = None
        # The last block is checked before it is given out, so that totals are named before any missing value in them.
        for (block, values), following in itertools.pairwise(itertools.chain(filled(), [(None, None)])):
            assert block is not None and values is not None
            rows += len(values)
            top = values[0].copy() if top is None else top
            with np.errstate(invalid="ignore", over="ignore"):
                total = values.sum(axis=0, dtype=np.float64)
                sums += np.nansum(values, axis=0) if np.isnan(total).any() else total
            if following[0] is None and checked:
                self._check_ends(block, top, values[-1], sums, rows)
            yield values
        self.rows = rows
        self.left_out = omitted.notes()
        if warning := omitted.warning():
            warn_left_out(f"{self.path}: {warning}")

    def _check_ends(self, block: Block, top: HostArray, last: HostArray, sums: HostArray, rows: int) -> None:
        lines = block.text.split("\n")
        cut = 0 if '"' in block.text else max(len(lines) - _TAIL_LINES, 0)  # A line may be inside quotes.
        tail = list(self.dialect.rows(lines[cut:], block.first + cut)) or list(self._rows(block))
        totals.check_labels(self.path, tail, tail[-_TAIL_ROWS:], self.text)
        if rows > 3:
            totals.check_sum(self.path, tail[-1].line, last, sums)
            totals.check_sum(self.path, self.start, top, sums)

    def labels(self, positions: Sequence[int]) -> Iterator[Labels]:
        names = self.label_names(positions)
        omitted = self._omitted()
        rows = 0
        for block in self._blocks(chunk_cells(SMALL_BUFFER)):
            batch = self._columns(block, positions, "string")
            columns = [] if batch is None else [[cell.strip() for cell in column.to_pylist()] for column in batch]
            if batch is None or not all(map(any, zip(*columns, strict=True))):  # an empty row?
                cells = [[row.cells[position].strip() for position in positions] for row in self._rows(block)]
                columns = [[row[i] for row in cells] for i in range(len(positions))]
            rows += len(columns[0])
            omitted.add(block.left_out)
            yield {name: np.array(column, object) for name, column in zip(names, columns, strict=True)}
        self.rows = rows
        self.left_out = omitted.notes()

    def count(self) -> int:
        if self.rows is None:
            self.rows = sum(len(column) for chunk in self.labels([0]) for column in chunk.values())
        return self.rows
