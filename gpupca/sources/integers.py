"""Integers beyond 2**53, such as nanosecond times, which float64 rounds."""

import numpy as np

from gpupca._types import Array

EXACT = 2.0**53


def at_risk(values: Array, spread: float = 0.0) -> list[int]:
    """The columns of a float64 host block where such rounding could reach 1e-12 of the deviation."""
    if not max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0)) >= EXACT:
        return []
    sizes = np.fmax.reduce(abs(values))
    large = np.flatnonzero((sizes >= EXACT) & (sizes <= 2.0**64))
    return large[np.nanstd(values[:, large], axis=0).clip(spread) < 1e-4 * sizes[large]].tolist()


def has_long(floats: Array) -> bool:
    """Whether some of these may be integers that were rounded."""
    return floats.dtype == np.float64 and bool((abs(floats) >= EXACT).any())


def check_digits(values: Array, name: str | None = None, spread: float = 0.0) -> None:
    """Refuse integers that are at risk, and that float64 would change.

    `values`, (..., rows, columns), may be masked, or be objects. `spread` is their deviation in a fit, if one is known.
    """
    for *member, at in np.ndindex(*values.shape[:-2], values.shape[-1]):
        column = np.ma.compressed(values[(*member, slice(None), at)])
        if column.dtype == object:
            column = np.array([int(value) for value in column if str(value).strip(" +-").isdecimal()], object)
        if at_risk(column[:: len(column) // 1024 | 1, None].astype(np.float64), spread):
            changed = next((value for value in map(int, column) if value != float(value)), None)
            if changed:
                raise ValueError(rounding_refusal(f"Column {name or at}", changed))


def rounding_refusal(where: str, value: int) -> str:
    return (
        f"{where} holds integers such as {value}, which float64 would round, beside gaps or other kinds of number. "
        "Subtract a round number from that column, or leave it out."
    )
