"""From lines to cells, and from cells to numbers."""

import contextlib
import csv
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupca.formats.refusals import Unreadable

SPACES = " "  # as a delimiter: any run of spaces and tabs
DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", SPACES: "spaces"}
GAPS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "?", "."])
NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)?|[.,]\d+|\d+\.)([eE][-+]?\d+)?")
# A comma that may as well separate thousands.
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Row(NamedTuple):
    line: int  # counted from 1
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    path: Path
    delimiter: str
    decimal: str = "."
    skip: Collection[int] = ()

    def split(self, line: str) -> list[str]:
        return next(self._reader(iter([line])), [])

    def rows(self, lines: Sequence[str], first: int) -> Iterator[Row]:
        """The rows that are not empty, comments or skipped, in lines that start at line `first`."""
        kept = ("" if n in self.skip or self.is_comment(line) else line for n, line in enumerate([*lines, ""], first))
        reader, start = self._reader(kept), first
        for cells in reader:
            if any(map(str.strip, cells)):
                if reader.line_num > len(lines):
                    raise Unreadable(f"{self.path}, line {start:,}: a quote opens and is never closed.")
                yield Row(start, cells)
            start = first + reader.line_num

    def _reader(self, lines: Iterator[str]) -> Any:
        if self.delimiter == SPACES:
            lines = (line.replace("\t", " ").strip() for line in lines)
        return csv.reader((line + "\n" for line in lines), delimiter=self.delimiter, skipinitialspace=True)

    def is_comment(self, line: str) -> bool:
        """A line that starts with #, unless that begins a cell, such as #7 or #N/A, in a row of numbers."""
        return line.startswith("#") and (line[1:2] in " \t#" or not _figures(self.split(line)[1:]))

    def numbers(self, cells: Sequence[str]) -> tuple[np.ndarray[Any, Any], list[int]]:
        """The cells' values, with NaN for gaps and words, and which of the cells are words."""
        # Python would read the label 1_2 as twelve.
        if self.decimal == "." and "_" not in "".join(cells):
            with contextlib.suppress(ValueError):
                return np.array(cells, np.float64), []
        values = [self._number(cell.strip()) for cell in cells]
        return np.array(values, np.float64), [i for i, value in enumerate(values) if value is None]

    def _number(self, cell: str) -> float | None:
        if cell in GAPS:
            return math.nan
        if "_" in cell or (self.decimal == "," and "." in cell):
            return None
        try:
            return float(cell.replace(self.decimal, "."))
        except ValueError:
            return None


def find_delimiter(path: Path, lines: Sequence[str]) -> str:
    """The one that sets free the most digits. Of equals, the first in DELIMITERS."""
    lines = [line[:5_000] for line in lines if line.strip() and not line.startswith("# ")][-200:]
    cells = {d: [Dialect(path, d).split(line) for line in lines] for d in DELIMITERS}
    scores = {d: sum(_figures(row) for row in rows if len(row) > 1) for d, rows in cells.items()}
    # Spaces also occur inside labels, so they are the last resort, or else they part numbers such as 1,5 2,5.
    best = max((d for d in DELIMITERS if d != SPACES), key=scores.__getitem__)
    with_commas = [cell for row in cells[SPACES] for cell in row if "," in cell]
    decimal_commas = best == "," and 2 * sum(bool(NUMBER.fullmatch(c)) for c in with_commas) > len(with_commas)
    return SPACES if scores[SPACES] > scores[best] and (decimal_commas or not scores[best]) else best


def find_decimal(dialect: Dialect, rows: Sequence[Row]) -> str:
    """The mark that most of the numbers have."""
    numbers = [(row.line, c) for row in rows for c in map(str.strip, row.cells[:500]) if NUMBER.fullmatch(c)]
    marks = Counter(mark for _, cell in numbers for mark in ".," if mark in cell)
    if marks[","] <= marks["."]:
        return "."
    commas = [(line, cell) for line, cell in numbers if "," in cell]
    if dialect.delimiter != ";" and all(GROUPED.fullmatch(cell) for _, cell in commas):
        raise Unreadable(
            f"{dialect.path}, line {commas[0][0]:,}: the comma in {commas[0][1]!r} may mark decimals or thousands. "
            "For decimals, say --decimal , and for thousands, save the numbers without separators."
        )
    return ","


def _figures(cells: Sequence[str]) -> int:
    """How many characters are in the cells that are numbers."""
    return sum(len(cell) for cell in map(str.strip, cells) if NUMBER.fullmatch(cell))
