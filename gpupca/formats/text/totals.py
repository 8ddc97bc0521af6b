"""A row of totals is no sample, and it would dominate the first component."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.formats.refusals import Unreadable
from gpupca.formats.text.cells import Row

SUMMARY = re.compile(r"((grand|sub|column)[- ]?)?(totals?|sum|summe|gesamt|mean|average|avg|median|std|sd):?", re.I)


def check_labels(path: Path, rows: Sequence[Row], suspects: Sequence[Row], text: Collection[int]) -> None:
    """Refuse a suspect labelled Total or the like, unless other rows show that to be an ordinary category."""
    for column in text:
        seen = Counter(row.cells[column].strip() for row in rows if column < len(row.cells))
        for row in suspects:
            label = row.cells[column].strip() if column < len(row.cells) else ""
            if SUMMARY.fullmatch(label) and seen[label] == 1:
                raise _refusal(path, row.line, f"it is labelled {label!r}")


def check_sums(path: Path, line: int, last: np.ndarray[Any, Any], sums: np.ndarray[Any, Any]) -> None:
    """Refuse a last row that in most columns is the sum of the others. `sums` includes it."""
    with np.errstate(invalid="ignore", over="ignore"):
        telling = np.isfinite(last) & ((last != 0) | (sums != 0))
        equal = telling & np.isclose(sums - last, last, rtol=1e-3, atol=0)
    if equal.sum() > max(telling.sum() / 2, 1):
        raise _refusal(path, line, "it is the sum of the rows above")


def _refusal(path: Path, line: int, reason: str) -> Unreadable:
    return Unreadable(
        f"{path}, line {line:,} looks like a row of totals: {reason}. "
        f"Leave it out with --skip {line}, or say --keep-totals if it is a sample."
    )
