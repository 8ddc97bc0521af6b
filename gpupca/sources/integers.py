"""Integers beyond 2**53, such as nanosecond times, which float64 rounds."""

import numpy as np

from gpupca.backends.base import Array

EXACT = 2.0**53


def at_risk(values: Array) -> list[int]:
    """The columns of a float64 host block where such rounding could reach 1e-12 of the deviation."""
    if not max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0)) >= EXACT:
        return []
    sizes = np.fmax.reduce(abs(values))
    large = np.flatnonzero((sizes >= EXACT) & (sizes <= 2.0**64))
    return large[np.nanstd(values[:, large], axis=0) < 1e-4 * sizes[large]].tolist()


def rounding_refusal(where: str, value: int) -> str:
    return (
        f"{where} holds integers such as {value}, which float64 would round, beside gaps or other kinds of number. "
        "Subtract a round number from that column, or leave it out."
    )
