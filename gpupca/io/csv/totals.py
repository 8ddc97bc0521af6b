"""A row of totals is no sample, and it would dominate the first component."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from gpupca._types import HostArray
from gpupca.errors import Hint, Message
from gpupca.io.csv.cells import Row
from gpupca.io.errors import ReadError

TOTAL = re.compile(r"(.+ )?(grand|sub)?-?totals?:?|sub-?total\b.*", re.I)  # Spreadsheets write North Total.
# These are also categories and names, so they count only once, and only at either end of a table.
SUMMARY = re.compile(
    r"(column[- ]?)?(sum|summe|gesamt|mean|average|avg|median|std|sd|st\w*\.? ?dev\w*\.?|variance|(min|max)(imum)?):?",
    re.I,
)
MAX_NAMED_LINES = 100  # in one message
_TOLERANCE = 1e-3  # relative, as the parts of a sum may have been rounded


def may_be_labelled(text: str) -> bool:
    """A quick look that spares most blocks of a large file from `check_labels`."""
    return "otal" in text or "OTAL" in text


def check_labels(path: Path, rows: Sequence[Row], ends: Sequence[Row], text: Collection[int]) -> None:
    """Refuse rows labelled Total, unless all are; and those of the `ends` that alone are labelled Mean or the like."""
    at_end = {row.line for row in ends}
    for column in text:
        labels = {row.line: row.cells[column].strip() for row in rows if column < len(row.cells)}
        seen = Counter(labels.values())
        totals = set(filter(TOTAL.fullmatch, seen))
        lines = [
            line
            for line, label in labels.items()
            if (label in totals and len(totals) < len(seen))
            or (line in at_end and seen[label] == 1 and SUMMARY.fullmatch(label))
        ]
        if lines:
            raise _totals_error(path, lines, f"it is labelled {labels[lines[0]][:60]!r}")


def check_subtotals(path: Path, lines: Sequence[int], values: HostArray) -> None:
    """Refuse rows that are the sum of those above them, back to the last such row."""
    found: list[int] = []
    start = 0
    while len(found) < MAX_NAMED_LINES and (at := _first_subtotal(np.nan_to_num(values[start:]))):
        found.append(lines[start + at])
        start += at + 1
    if found:
        raise _totals_error(path, found, "it is the sum of the rows above")


def _first_subtotal(values: HostArray) -> int | None:
    rows = values[1:]
    above = values[:-1]
    with np.errstate(invalid="ignore", over="ignore"):
        # Among so many rows, small round numbers, and sums that cancel, agree by chance.
        is_largest = 0.99 * abs(rows) > np.maximum.accumulate(abs(above))
        informative = is_largest & ((abs(rows) >= 10) | (rows % 0.5 != 0))
        hits = np.flatnonzero(_mostly(informative & _agree(above.cumsum(axis=0), rows), rows != 0))
    return int(hits[0]) + 1 if len(hits) else None


def check_sum(path: Path, line: int, row: HostArray, sums: HostArray) -> None:
    """Refuse a row that in most columns is the sum of the others. `sums` includes it."""
    with np.errstate(invalid="ignore", over="ignore"):
        informative = np.isfinite(row) & ((row != 0) | (sums != 0))
        if _mostly(informative & _agree(sums - row, row), informative):
            raise _totals_error(path, [line], "it is the sum of the other rows")


def _agree(sums: HostArray, stated: HostArray) -> HostArray:
    return abs(sums - stated) <= _TOLERANCE * abs(stated)


def _mostly(agreeing: HostArray, among: HostArray) -> HostArray:
    return agreeing.sum(axis=-1) > np.maximum(among.sum(axis=-1) / 2, 1)


def _totals_error(path: Path, lines: Sequence[int], reason: str) -> ReadError:
    them = "it" if len(lines) == 1 else "it and those like it"
    skip = Hint("skip", lines[0] if len(lines) == 1 else list(lines[:MAX_NAMED_LINES]))
    advice = Message(f"Leave {them} out with ", skip, ", or say ", Hint("keep_totals", True), " if it is a sample.")
    return ReadError(f"{path}, line {lines[0]:,} looks like a row of totals: {reason}. ", advice)
