"""Where a table starts, what its header says and which columns hold text, judged from the first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpupca._types import HostArray
from gpupca.errors import Hint, Message
from gpupca.io.csv.cells import GROUPED, MISSING, SPACES, Dialect, Row
from gpupca.io.errors import ReadError, listed
from gpupca.io.table import ROW_NAMES, clean_name, is_identifier

# Meant as a number, though it cannot be read as one: 1,234.5 or 12% or <0.1 or (3) or 1.5D+03,
# 1.5 kg or 1.5±0.2, or marked as text for a spreadsheet.
FORMATTED = re.compile(
    r"[(<>~$€£\u2264\u2265]?\s?[-+\u2212]?[$€£]?"
    r"(\d{1,3}([,.'\s]\d{3})+|\d+|(?=[.,]\d))([.,]\d+)?([eE][-+]?\d+|[dD][-+]\d+)?\s?[-)%€,;]?"
    r"|[-+\u2212]?\d+([.,]\d+\s?[°µa-zA-Z][°µa-zA-Z/²³]{0,7}|([.,]\d+)?\s?±.+)"
    r"""|('|=")[-+]?\d+[.,]\d+"?"""
)
PLACEHOLDER = re.compile(r"[-\u2013\u2014.*]*|n\.?[ad]\.?|\\N", re.I)  # for a number, though not one of MISSING
_YEARS = (1900, 2100)
_MIN_ORDERED = 8  # numbers in a row, before their order is unlikely to be chance


@dataclass(frozen=True)
class Layout:
    start: int  # the line of the first data row
    header: int  # its line, or 0
    width: int
    names: list[str] | None
    text: list[int]
    notes: list[str]


class Head:
    """The first rows of a file, each as cells and as numbers."""

    def __init__(self, dialect: Dialect, rows: Sequence[Row]) -> None:
        self.path = dialect.path
        self.rows = rows
        self.spaced = dialect.delimiter == SPACES  # Then any title has several cells.
        parsed = [dialect.numbers(row.cells) for row in rows]
        self.values = [values for values, _ in parsed]
        self.words = [
            [i for i in words if not FORMATTED.fullmatch(row.cells[i].strip())]
            for row, (_, words) in zip(rows, parsed, strict=True)
        ]
        self.is_number = [~np.isnan(values) for values in self.values]
        for is_number, (_, unread), words in zip(self.is_number, parsed, self.words, strict=True):
            is_number[list(set(unread) - set(words))] = True
        numeric = [i for i, is_number in enumerate(self.is_number) if is_number.any()]
        if not numeric:
            what = f"it starts with {rows[0].cells[0][:60]!r}" if rows else "it is empty"
            advice = Message(" Check ", Hint("delimiter"), ".") if rows else ""
            raise ReadError(f"{self.path} has no rows of numbers: {what}.", advice)
        # Of equally common lengths the later wins, as titles come first.
        self.length = Counter(len(rows[i].cells) for i in reversed(numeric)).most_common(1)[0][0]
        self.body = [i for i in numeric if len(rows[i].cells) == self.length]
        self.width = max(_filled(rows[i].cells) for i in self.body)

    def text_columns(self, body: Sequence[int]) -> list[int]:
        """Those with more words than numbers, in count and in variety. A repeated ND or a typo makes no label."""
        body = [i for i in body if len(self.rows[i].cells) >= self.width]
        words: dict[int, list[str]] = {}
        for i in body:
            for column in self.words[i]:
                words.setdefault(column, []).append(self.rows[i].cells[column])

        def is_text(column: int) -> bool:
            numbers = [self.rows[i].cells[column] for i in body if self.is_number[i][column]]
            return len(words[column]) > len(numbers) and len(set(words[column])) > len(set(numbers))

        return sorted(column for column in words if column < self.width and is_text(column))

    def body_from(self, start: int) -> list[int]:
        return [i for i in self.body if i >= start]

    def matrix(self, rows: Sequence[int], columns: HostArray) -> HostArray:
        return np.array([self.values[i][columns] for i in rows]).reshape(len(rows), len(columns))


@np.errstate(invalid="ignore", over="ignore")  # A cell may be infinite.
def find_layout(
    dialect: Dialect, rows: Sequence[Row], comments: Sequence[Row], header: bool | None, whole: bool
) -> Layout:
    head = Head(dialect, rows)
    numeric = np.delete(np.arange(head.width), head.text_columns(head.body[1:] or head.body))
    used = numeric[np.any([head.is_number[i][numeric] for i in head.body], axis=0)]
    first = next((i for i in head.body if 2 * head.is_number[i][used].sum() > len(used)), head.body[0])
    comment = None if header is False else _commented_header(head, comments, rows[first].line)
    at = None if header is False else _header(head, first, used, bool(header) and not comment)
    start = at + 1 if at is not None else min(i for i in range(first + 1) if i == first or _is_data(head, i, used))
    if start == len(rows):
        raise ReadError(f"{head.path} has a header and no rows of numbers.")
    title = comment if at is None else rows[at]
    if title is None and header is None and start and not head.spaced:
        _check_title(head, rows[start - 1], head.words[start - 1])
    text = head.text_columns(range(start, len(rows)))
    if title and header is None and len(title.cells) < head.width and dialect.delimiter == ",":
        _check_thousands(head, title, start)
    names = None if title is None else _names(head, title, start, text)
    if not whole:  # Numbers may follow, and must not be passed over as labels.
        body = [rows[i].cells for i in head.body_from(start)]
        text = [column for column in text if not all(PLACEHOLDER.fullmatch(cells[column].strip()) for cells in body)]
    text += [i for i, name in enumerate(names or ()) if is_identifier(name) and i not in text]
    notes = [f"header: line {title.line:,}" if title else "header: none"]
    if above := [row.line for row in rows[: start if at is None else at]]:
        notes.append(f"left out above the table: line {listed(above)}")
    return Layout(rows[start].line, title.line if title else 0, len(names) if names else head.width, names, text, notes)


def _skip_if(condition: str, row: Row) -> Message:
    return Message(f" If {condition}, say ", Hint("skip", row.line), ".")


def _filled(cells: Sequence[str]) -> int:
    """The length of a row without its trailing separators."""
    return next((i + 1 for i in reversed(range(len(cells))) if cells[i].strip()), 0)


def _check_title(head: Head, row: Row, words: Sequence[int]) -> None:
    """Several words right above a table with no header are rather a header that does not fit it."""
    if len(words) == _filled(row.cells) > 1:
        raise ReadError(
            f"{head.path}, line {row.line:,} has {len(words):,} names for {head.width:,} columns. If numbers hold the "
            f"delimiter, as in 1,5 or 1,200, save the table with tabs.",
            _skip_if("the line is a title", row),
        )


def _check_thousands(head: Head, title: Row, start: int) -> None:
    """A header that is one cell short is R's, unless a comma has parted each number of one column."""
    rows = [head.rows[i].cells for i in head.body_from(start)]
    for at in range(1, head.width - 1):
        if len(rows) > 2 and all(GROUPED["."].fullmatch(f"{cells[at]},{cells[at + 1]}") for cells in rows):
            raise ReadError(
                f"{head.path}, line {title.line:,} has {len(title.cells):,} names for {head.width:,} columns, and "
                f"{rows[0][at]},{rows[0][at + 1]} may be one number. If so, save the table with tabs.",
                Message(" If the first column has no name, say ", Hint("header", True), "."),
            )


def _is_data(head: Head, i: int, used: HostArray) -> bool:
    """Whether a row above the first full one has to be read as data, and not passed over as a title."""
    cells = head.rows[i].cells
    if len(cells) != head.length:
        return bool(head.is_number[i].sum() > len(head.words[i]))
    return any(cells[column].strip() for column in used.tolist() if column or not head.words[i])


def _header(head: Head, first: int, used: HostArray, certain: bool) -> int | None:
    """Which row is the header, if any. `first` is the first row that is mostly numbers."""
    candidates = [i for i in range(first) if _could_name(head, i, used, certain)]
    if len(candidates) > 1 and candidates[-2] + 1 == candidates[-1]:
        upper, lower = (head.rows[i] for i in candidates[-2:])
        if len(upper.cells) > 1 and (upper.line + 1 == lower.line or not head.spaced):
            raise ReadError(
                f"{head.path} has two header rows: line {upper.line} ({listed(upper.cells, 3)}) and line {lower.line} "
                f"({listed(lower.cells, 3)}).",
                _skip_if("the second is a row of units", lower),
                _skip_if("the first is a title or names groups of columns", upper),
            )
    if candidates:
        return candidates[-1]
    return first if certain or _is_numeric_header(head, first, used) else None


def _could_name(head: Head, i: int, used: HostArray, certain: bool) -> bool:
    cells = head.rows[i].cells
    short = len(cells) == head.length - 1 == head.width - 1  # R gives the row names no header cell.
    if not short and not (head.width <= len(cells) and _filled(cells) <= head.length):
        return False
    names = [cells[column - short].strip() for column in used.tolist() if column >= short]
    if short:
        # Numbers that do not rise, as wavelengths do, are rather a sample that has lost a cell.
        rising = bool((np.diff(head.values[i][head.is_number[i]]) > 0).all())
        return 2 * sum(map(bool, names)) > len(names) and (certain or rising or not _is_data(head, i, used))
    return 2 * int(np.isin(used, head.words[i]).sum()) > len(names) - sum(name in MISSING - {""} for name in names) > 0


def _is_numeric_header(head: Head, first: int, used: HostArray) -> bool:
    """Whether a first row of numbers is wavelengths, years or the like. Where that is in doubt, ask."""
    used = used[np.isfinite(head.values[first][used])]
    top = head.values[first][used]
    rest = head.matrix(head.body_from(first + 1), used)
    if len(top) < 2 or not len(rest):
        return False
    steps = np.diff(np.vstack([top, rest]))
    ordered = np.asarray((steps > 0).all(axis=1) | (steps < 0).all(axis=1))
    low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
    far = len(rest) > 2 and ((top > high + 2 * (high - low)) | (top < low - 2 * (high - low))).mean() > 0.5
    whole = bool((top % 1 == 0).all())
    counts = top[0] in (0, 1) and (steps[0] == 1).all() and not (steps[1:] == 1).all(axis=1).any()
    years = whole and _within_years(top).all() and _within_years(rest).mean() < 0.5
    unlike = far or counts or years or (whole and len(top) > 2 and (rest % 1 > 0).mean() > 0.5)
    alone = ordered[0] and len(top) >= _MIN_ORDERED and not ordered[1:].any()
    captions = [head.rows[i].cells[0].strip() for i in head.body_from(first)]
    corner = not captions[0] and all(captions[1:])
    if unlike and (alone or (ordered[0] and corner)):
        return True
    # A word such as gene, above labels that all have a number in them.
    plain = [not re.search(r"\d", caption) for caption in captions]
    captioned = len(rest) > 2 and len(top) > 2 and plain[0] and not any(plain[1:]) and not ordered[1:].all()
    if alone or (ordered[0] and (unlike or captioned)) or (far and whole and len(set(top.tolist())) == len(top)):
        row = head.rows[first]
        raise ReadError(
            f"{head.path}, line {row.line:,} ({listed(row.cells, 4)}) may be a header of numbers, such as "
            "wavelengths or years, or it may be a sample.",
            Message(" Say ", Hint("header", True), " or ", Hint("header", False), "."),
        )
    return False


def _within_years(values: HostArray) -> HostArray:
    return (values >= _YEARS[0]) & (values <= _YEARS[1])


def _commented_header(head: Head, comments: Sequence[Row], start: int) -> Row | None:
    """NumPy's savetxt, among others, writes the header as a comment just above the numbers."""
    return next((c for c in comments if c.line == start - 1 and len(c.cells) == head.length > 1), None)


def _names(head: Head, title: Row, start: int, text: Sequence[int]) -> list[str]:
    names = [clean_name(cell) for cell in title.cells[: max(_filled(title.cells), head.width)]]
    if len(names) < head.width:
        column = head.matrix(head.body_from(start), np.array([0]))
        cells = [head.rows[i].cells[0] for i in head.body_from(start)]
        if len(set(cells)) < len(cells) or (0 not in text and (column != column.round()).any()):
            raise ReadError(
                f"{head.path}, line {title.line:,} has {len(names):,} names for {head.width:,} columns, and the first "
                f"column does not look like row names.",
                Message(" Add the missing name, or say ", Hint("skip", title.line), "."),
            )
        names.insert(0, "")
    return [
        name or (f"column_{i + 1}" if i and not _counts_rows(head, i, start) else ROW_NAMES)
        for i, name in enumerate(names)
    ]


def _counts_rows(head: Head, column: int, start: int) -> bool:
    values = head.matrix(head.body_from(start), np.array([column])).ravel()
    return bool(np.array_equal(values - values[:1], np.arange(len(values))))
