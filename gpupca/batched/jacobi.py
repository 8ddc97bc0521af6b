"""Jacobi's method for matrices so small that a library call for each costs more than solving it.

Each rotation is a few array operations across all the members. Small eigenvalues of a matrix that is already nearly
diagonal come out with full relative accuracy.
"""

from itertools import combinations
from typing import Any

from gpupca._types import Array

LARGEST_ORDER = 4
_FEWEST_SWEEPS, _MOST_SWEEPS = 3, 12


def eigh(xp: Any, matrices: Array) -> tuple[Array, Array]:
    """Eigenvalues, falling, and vectors as columns, of positive semidefinite matrices whose trace is at most 1."""
    members, order, _ = matrices.shape
    entries = matrices.T.copy()  # Only the upper triangle is kept up to date.
    vectors = xp.eye(order)[..., None] * xp.ones(members)  # as rows
    for sweep in range(_MOST_SWEEPS):
        rotated = False
        for p, q in combinations(range(order), 2):
            if (
                sweep < _FEWEST_SWEEPS
                or (entries[p, q] ** 2 > 2.0**-102 * abs(entries[p, p] * entries[q, q]) + 1e-70).any()
            ):
                _rotate(xp, entries, vectors, p, q)
                rotated = True
        if not rotated:
            break
    values = [entries[p, p] for p in range(order)]
    for p, q in combinations(range(order), 2):
        if (rising := values[p] < values[q]).any():
            _turn(vectors[p], vectors[q], 1.0 - rising, 1.0 * rising)
            values[p], values[q] = xp.maximum(values[p], values[q]), xp.minimum(values[p], values[q])
    return xp.stack(values).T, vectors.T


def _rotate(xp: Any, entries: Array, vectors: Array, p: int, q: int) -> None:
    """Make entry (p, q) zero, by the smaller of the two angles that do."""
    off, gap = entries[p, q], (entries[q, q] - entries[p, p]) / 2
    tangent = off / (gap + xp.copysign(xp.sqrt(gap * gap + off * off + 1e-200), gap))
    cosine = 1 / xp.sqrt(1 + tangent * tangent)
    sine = tangent * cosine
    off *= tangent
    entries[p, p] -= off
    entries[q, q] += off
    entries[p, q] = 0
    for r in range(len(entries)):
        if r not in (p, q):
            _turn(entries[min(r, p), max(r, p)], entries[min(r, q), max(r, q)], cosine, sine)
    _turn(vectors[p], vectors[q], cosine, sine)


def _turn(first: Array, second: Array, cosine: Array, sine: Array) -> None:
    taken = sine * first
    first *= cosine
    first -= sine * second
    second *= cosine
    second += taken
