"""Reading text in blocks of whole rows, with a limit on how much one row can take."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from gpupca.io.csv.cells import DELIMITERS, Dialect, may_end_in_quotes
from gpupca.io.errors import LONGEST_CELL, read_line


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
        if (len(lines) - quoted >= most_lines and lines[-1][:1] != "#") or beyond > 4 or comments > LONGEST_CELL:
            return lines, False
        lines.append(line.removesuffix("\n"))
        if line[0] == "#" and not in_quotes:
            comments += len(line) + 64  # with what Python takes for a string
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
