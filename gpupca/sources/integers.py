"""Integers beyond 2**53, such as nanosecond times, which float64 rounds."""

import numpy as np

from gpupca._types import Array, HostArray

EXACT = 2.0**53
_MIN_RELATIVE_STD = 1e-4  # Below it, rounding could reach 1e-12 of the standard deviation.
_SAMPLE_ROWS = 1024


def sample_rows(n_rows: int) -> slice:
    """Enough rows for a standard deviation. An odd step does not lock onto alternating rows."""
    return slice(None, None, n_rows // _SAMPLE_ROWS | 1)


def at_risk(values: HostArray, fitted_std: float = 0.0) -> list[int]:
    """The columns of a float64 host block whose variation such rounding could spoil."""
    if not max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0)) >= EXACT:
        return []
    sizes = np.fmax.reduce(abs(values))
    large = np.flatnonzero((sizes >= EXACT) & (sizes <= 2.0**64))
    return large[np.nanstd(values[:, large], axis=0).clip(fitted_std) < _MIN_RELATIVE_STD * sizes[large]].tolist()


def has_long(floats: Array) -> bool:
    """Whether some of these may be integers that were rounded."""
    return floats.dtype == np.float64 and bool((abs(floats) >= EXACT).any())


def check_digits(values: Array, name: str | None = None, fitted_std: float = 0.0) -> None:
    """Refuse integers that are at risk, and that float64 would change.

    `values`, (..., rows, columns), may be masked, or be objects. `fitted_std` is from a fit, if there was one.
    """
    for *batch_index, at in np.ndindex(*values.shape[:-2], values.shape[-1]):
        column = np.ma.compressed(values[(*batch_index, slice(None), at)])
        if column.dtype == object:
            column = np.array([int(value) for value in column if str(value).strip(" +-").isdecimal()], object)
        if at_risk(column[sample_rows(len(column)), None].astype(np.float64), fitted_std):
            refuse_rounded(f"Column {name or at}", column)


def refuse_rounded(where: str, integers: Array) -> None:
    for value in map(int, integers):
        if value != float(value):
            raise ValueError(rounding_refusal(where, value))


def rounding_refusal(where: str, value: int) -> str:
    return (
        f"{where} holds integers such as {value}, which float64 would round, beside missing values or other kinds of "
        "number. Subtract a round number from that column, or leave it out."
    )
