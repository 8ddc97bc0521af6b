"""From lines to cells, and from cells to numbers."""

import contextlib
import csv
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import HostArray
from gpupca.errors import Hint, Message
from gpupca.io.errors import LONGEST_CELL, ReadError

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))  # The module has one limit for all its readers.

SPACES = " "  # as a delimiter: any run of spaces and tabs
DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", SPACES: "spaces"}
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "?", "."])
NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d+)?|[.,]\d+|\d+\.)([eE][-+]?\d+)?")
_MARKS = (".", ","), (",", ".")  # of decimals and of thousands
# Numbers with separators of thousands, by their decimal mark.
GROUPED = {
    mark: re.compile(rf"[-+\u2212]?[1-9]\d{{0,2}}([{other}'\u2019\s])\d{{3}}(\1\d{{3}})*([{mark}]\d+)?")
    for mark, other in _MARKS
}
SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|NUM!|REF!|NAME\?|NULL!)")
NUMBER_SIGN = re.compile(r"# ?(\d|of )")  # as in the labels "# 5" and "# of visits"
QUOTED = re.compile(r'"(?<![^\n\t;|, ]")[^"]*+(?:""[^"]*+)*+"')
_LONG = 200  # characters in a quoted cell
_SAMPLE_LINES = 200  # that the delimiter is judged from
_END = 2_500  # characters from each end of those
_SAMPLE_CELLS = 500  # of each row, that the decimal mark is judged from


class Row(NamedTuple):
    line: int  # counted from 1
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    path: Path
    delimiter: str
    decimal: str = "."
    skip: Collection[int] = ()
    thousands: bool = False  # whether the other mark is known to separate them: from the user, or from 1,234.5
    labelled: int = 0  # how many cells most rows have, if none starts with a number

    def split(self, line: str) -> list[str]:
        try:
            return next(self._reader(iter([line])), [])
        except csv.Error:  # A cell is too long, perhaps as this is not the delimiter. `records` names the line.
            return []

    def records(self, lines: Iterable[str], first: int) -> Iterator[tuple[Row, int]]:
        """Each row and its last line, in lines that start at line `first`. Comments and skipped lines have no cells."""
        start = first
        # The reader asks for a line only when it needs one, so a line past `start` is inside quotes.
        kept = (
            "" if n in self.skip or (n == start and self.is_comment(line)) else line
            for n, line in enumerate(lines, first)
        )
        reader = self._reader(kept)
        try:
            for cells in reader:
                yield Row(start, cells), first + reader.line_num - 1
                start = first + reader.line_num
        except csv.Error:
            raise ReadError(
                f"{self.path}, line {start:,}: a cell has over {LONGEST_CELL:,} characters, which is the limit. "
                "Shorten it, or see whether a quote is never closed."
            ) from None

    def rows(self, lines: Sequence[str], first: int, left_out: dict[int, str] | None = None) -> Iterator[Row]:
        """The rows that are not empty, comments or skipped. The lines of the others are put in `left_out`."""
        for row, last in self.records([*lines, ""], first):
            if any(map(str.strip, row.cells)):
                if last >= first + len(lines):
                    raise ReadError(f"{self.path}, line {row.line:,}: a quote opens and is never closed.")
                if last > row.line and self._swallows_rows(row.cells):
                    raise ReadError(
                        f"{self.path}, line {row.line:,}: a quote opens, and takes in the numbers down to line "
                        f"{last:,}. Remove it."
                    )
                yield row
            elif left_out is not None and row.line < first + len(lines):
                left_out[row.line] = lines[row.line - first]

    def _swallows_rows(self, cells: Sequence[str]) -> bool:
        """Whether a cell of several lines is rather some rows between two stray quotes, such as ditto marks."""
        inner = [re.split(f"[\n{re.escape(self.delimiter)}]", cell) for cell in cells if "\n" in cell]
        return any(len(parts) > len(cells) and 3 * sum(map(_is_number, parts)) >= len(parts) for parts in inner)

    def _reader(self, lines: Iterator[str]) -> Any:
        if self.delimiter == SPACES:
            lines = (line.replace("\t", " ").strip() for line in lines)
        return csv.reader((line + "\n" for line in lines), delimiter=self.delimiter, skipinitialspace=True)

    def is_comment(self, line: str) -> bool:
        """A line that starts with #, unless that begins a cell, such as #7 or #N/A, in a row of numbers."""
        if not line.startswith("#") or SPREADSHEET_ERROR.match(line):
            return False
        rest = self.split(line)[1:]
        if NUMBER_SIGN.match(line) and len(rest) + 1 == self.labelled:
            return False
        return line[1:2] in " \t#" or not (_numeric_chars(rest) or MISSING.intersection(filter(None, rest)))

    def numbers(self, cells: Sequence[str]) -> tuple[HostArray, list[int]]:
        """The cells' values, with NaN for missing values and words, and which of the cells are words."""
        # Python would read the label 1_2 as twelve.
        if self.decimal == "." and "_" not in "".join(cells):
            with contextlib.suppress(ValueError):
                return np.array(cells, np.float64), []
        values = [self._number(cell.strip()) for cell in cells]
        return np.array(values, np.float64), [i for i, value in enumerate(values) if value is None]

    def _number(self, cell: str) -> float | None:
        if cell in MISSING:
            return math.nan
        if cell[0].isalpha() and cell[0] not in "iInN":  # a word, known without the cost of an exception
            return None
        if (grouped := GROUPED[self.decimal].fullmatch(cell)) and (self.thousands or grouped[1] not in ".,"):
            cell = cell.replace(grouped[1], "")
        if "_" in cell or (self.decimal == "," and "." in cell):
            return None
        try:
            return float(cell.replace(self.decimal, ".").replace("\u2212", "-"))
        except ValueError:
            return None


def may_end_in_quotes(text: str, delimiter: str) -> bool:
    """False is certain: a lone quote within a cell either closes it or means inches. Pairs change nothing."""
    if '"' not in text:
        return False
    before, quote, _ = text.replace('""', "").rpartition('"')
    if SPACES in delimiter:
        delimiter += "\t"
    else:
        before = before.rstrip(" ")
    return bool(quote) and before[-1:] in delimiter + "\n"


def find_delimiter(path: Path, lines: Sequence[str]) -> str:
    """The one that puts the most characters in cells that are numbers. A tie goes to the first in DELIMITERS."""
    # Quoted text that is long, or of several lines, would hide the numbers beside it.
    text = QUOTED.sub(lambda cell: "x" if len(cell[0]) > _LONG or "\n" in cell[0] else cell[0], "\n".join(lines))
    lines = [line for line in text.split("\n") if line.strip() and (line[:2] != "# " or NUMBER_SIGN.match(line))]
    lines = [line if len(line) < 2 * _END else line[:_END] + line[-_END:] for line in lines[-_SAMPLE_LINES:]]
    cells = {d: [Dialect(path, d).split(line) for line in lines] for d in DELIMITERS}
    scores = {d: sum(_numeric_chars(row) for row in rows if len(row) > 1) for d, rows in cells.items()}
    # Spaces also occur inside labels, so they are the last resort, or else they part numbers such as 1,5 2,5.
    best = max((d for d in DELIMITERS if d != SPACES), key=scores.__getitem__)
    with_commas = [cell for row in cells[SPACES] for cell in row if "," in cell]
    decimal_commas = best == "," and 2 * sum(bool(NUMBER.fullmatch(c)) for c in with_commas) > len(with_commas)
    return SPACES if scores[SPACES] > scores[best] and (decimal_commas or not scores[best]) else best


def with_labels(dialect: Dialect, lines: Sequence[str]) -> Dialect:
    """Where rows start with words, "# 5" is one more such word. Where they start with numbers, it is a comment."""
    if dialect.delimiter == SPACES or not any(map(NUMBER_SIGN.match, lines)):
        return dialect
    rows = [cells for line in lines if not line.startswith("#") and len(cells := dialect.split(line)) > 1]
    if not rows or any(_is_number(cells[0]) for cells in rows):
        return dialect
    return replace(dialect, labelled=Counter(map(len, rows)).most_common(1)[0][0])


def with_decimal(dialect: Dialect, rows: Sequence[Row]) -> Dialect:
    """With the mark that most of the numbers have, unless it may as well separate thousands in every one."""
    marked: dict[str, list[str]] = {".": [], ",": []}
    first: dict[str, int] = {}  # the line of each mark's first number
    columns: dict[str, set[int]] = {".": set(), ",": set(), "": set()}  # those with each mark, and with 537
    for row in rows:
        for column, cell in enumerate(map(str.strip, row.cells[:_SAMPLE_CELLS])):
            if (mark := _last_mark(cell)) and _is_number(cell):
                marked[mark].append(cell)
                first.setdefault(mark, row.line)
                columns[mark].add(column)
            elif cell.isdecimal() and len(cell) == 3 and row is not rows[0]:
                columns[""].add(column)
    sure = {mark: [cell for cell in marked[mark] if not GROUPED[other].fullmatch(cell)] for mark, other in _MARKS}
    mark, other = max(_MARKS, key=lambda marks: (len(sure[marks[0]]), len(marked[marks[0]])))
    # Three decimals after a point are common. They are in doubt after semicolons, or in a column that also has 537.
    in_doubt = mark == "," or dialect.delimiter == ";" or columns[mark] & columns[""]
    if marked[mark] and not sure[mark] and in_doubt:
        cell = marked[mark][0]
        problem = f"{dialect.path}, line {first[mark]:,}: the {mark!r} in {cell!r} may mark decimals or thousands."
        advice = Message(" Say ", Hint("decimal", mark), " for decimals, or ", Hint("decimal", other))
        raise ReadError(problem, advice, f" to read it as {cell.replace(mark, '')}.")
    return replace(dialect, decimal=mark, thousands=any(other in cell for cell in sure[mark]))


def _last_mark(cell: str) -> str:
    return "," if cell.rfind(",") > cell.rfind(".") else "." * ("." in cell)


def _numeric_chars(cells: Sequence[str]) -> int:
    """How many characters are in the cells that are numbers."""
    return sum(len(cell.strip()) for cell in cells if _is_number(cell))


def _is_number(cell: str) -> bool:
    cell = cell.strip()
    return bool(NUMBER.fullmatch(cell) or GROUPED["."].fullmatch(cell) or GROUPED[","].fullmatch(cell))
