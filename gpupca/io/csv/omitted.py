"""A count of the lines of a table that are not read as rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpupca.io.csv.cells import Dialect

MOST_NAMED = 5


@dataclass
class Tally:
    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first) < MOST_NAMED:
            self.first.append(line)

    def describe(self, noun: str) -> str:
        places = ", ".join(map(str, self.first)) + ", ..." * (self.count > MOST_NAMED)
        plural = "s" * (self.count > 1)
        return f"left out {self.count:,} {noun.format(plural)}: line{plural} {places}"


class Omitted:
    """Lines with a gap or a number for each of a table's `numbers` columns may be samples, so they are kept apart."""

    def __init__(self, dialect: Dialect, numbers: int, start: int) -> None:
        self.dialect, self.numbers, self.start = dialect, numbers, start
        self.rows, self.others = Tally(), Tally()

    def add(self, lines: Mapping[int, str]) -> None:
        for number, line in lines.items():
            if number not in self.dialect.skip and self._resembles_row(line):
                self.rows.add(number)
            elif number >= self.start:
                self.others.add(number)

    def _resembles_row(self, line: str) -> bool:
        cells = self.dialect.split(line.lstrip("# ")) or [""]
        return len(cells) - len(self.dialect.numbers(cells)[1]) >= self.numbers

    def warning(self) -> str | None:
        if not self.rows.count:
            return None
        advice = "To keep such a row, write NA for its gaps, or put its label in quotes."
        return f"{self.rows.describe('empty or commented row{}')}. {advice}"

    def notes(self) -> list[str]:
        others = self.others.describe("blank, comment or skipped line{}") if self.others.count else None
        return [note for note in (self.warning(), others) if note]
