"""Reading text in blocks of whole rows, and counting the lines that are left out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from gpupca.io.csv.cells import DELIMITERS, Dialect, may_end_in_quotes
from gpupca.io.errors import LONGEST_CELL, read_line

MAX_NAMED_LINES = 5
_STRING_BYTES = 64  # that Python takes for an empty string
_MIN_LINES = 4  # in the head, however long they are


@dataclass(frozen=True)
class Block:
    first: int  # the number of its first line
    length: int  # in lines
    text: str
    left_out: dict[int, str] = field(default_factory=dict)  # the lines that parsing found to be no rows, by number


def head(file: IO[str], path: Path, most_lines: int, most_chars: int) -> tuple[list[str], bool]:
    """The first lines, and whether they are all. However long they are, there are several."""
    lines: list[str] = []
    chars = comments = beyond = quotes = quoted = 0
    in_quotes = False
    while line := read_line(file, path):
        has_enough = len(lines) - quoted >= most_lines and lines[-1][:1] != "#"
        if has_enough or beyond > _MIN_LINES or comments > LONGEST_CELL:
            return lines, False
        lines.append(line.removesuffix("\n"))
        if line[0] == "#" and not in_quotes:
            comments += len(line) + _STRING_BYTES
            continue
        if line.count('"') % 2:
            quotes += 1
            in_quotes = quotes % 2 == 1 and may_end_in_quotes(line, "".join(DELIMITERS))
        chars += len(line)
        if in_quotes and chars < 4 * most_chars:  # A cell of many lines counts as one.
            quoted += 1
        else:
            beyond += chars > most_chars
    return lines, True


def blocks(file: IO[str], dialect: Dialect, first: int, chars: int) -> Iterator[Block]:
    """From line `first` on, about `chars` at a time."""
    for _ in range(first - 1):
        read_line(file, dialect.path)
    while text := file.read(chars):
        text += read_line(file, dialect.path)
        if may_end_in_quotes(text, dialect.delimiter):
            text += _rest_of_row(file, dialect, text.removesuffix("\n").split("\n"), first)
        length = text.count("\n") + (text[-1] != "\n")
        yield Block(first, length, text)
        first += length


def _rest_of_row(file: IO[str], dialect: Dialect, lines: list[str], first: int) -> str:
    """The further lines that the last row takes, if a quote is open."""
    rest: list[str] = []

    def onwards() -> Iterator[str]:
        yield from lines
        chars = 0
        while chars <= LONGEST_CELL and (line := read_line(file, dialect.path)):
            rest.append(line)
            chars += len(line)
            yield line.removesuffix("\n")

    for _, last in dialect.records(onwards(), first):
        if last >= first + len(lines) - 1:
            break
    return "".join(rest)


@dataclass
class Tally:
    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first) < MAX_NAMED_LINES:
            self.first.append(line)

    def describe(self, noun: str) -> str:
        places = ", ".join(map(str, self.first)) + ", ..." * (self.count > MAX_NAMED_LINES)
        plural = "s" * (self.count > 1)
        return f"left out {self.count:,} {noun.format(plural)}: line{plural} {places}"


@dataclass
class Omitted:
    """The lines that are not read. Those that look like rows may be samples, so they are counted apart."""

    dialect: Dialect
    n_numbers: int  # in a row of the table
    start: int  # the line of the first row
    rows: Tally = field(default_factory=Tally)
    others: Tally = field(default_factory=Tally)

    def add(self, lines: Mapping[int, str]) -> None:
        for number, line in lines.items():
            if number not in self.dialect.skip and self._resembles_row(line):
                self.rows.add(number)
            elif number >= self.start:
                self.others.add(number)

    def _resembles_row(self, line: str) -> bool:
        cells = self.dialect.split(line.lstrip("# ")) or [""]
        return len(cells) - len(self.dialect.numbers(cells)[1]) >= self.n_numbers

    def warning(self) -> str | None:
        if not self.rows.count:
            return None
        advice = "To keep such a row, write NA for its missing values, or put its label in quotes."
        return f"{self.rows.describe('empty or commented row{}')}. {advice}"

    def notes(self) -> list[str]:
        others = self.others.describe("blank, comment or skipped line{}") if self.others.count else None
        return [note for note in (self.warning(), others) if note]
