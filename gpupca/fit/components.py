"""Orthonormalise and complete a model's components in place, a few columns at a time, since they may fill memory."""

from collections.abc import Iterator

import numpy as np

from gpupca._types import F64, Array, HostArray
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import FLOAT64
from gpupca.errors import PrecisionError
from gpupca.model import conventions

_BLOCK = 2**17  # values
_MAX_OVERLAP = 0.1  # from float64 products


def _column_blocks(rows: HostArray) -> Iterator[HostArray]:
    step = max(_BLOCK // max(len(rows), 1), len(rows))
    return (rows[:, start : start + step] for start in range(0, rows.shape[1], step))


def orthonormalise(components: HostArray, tol: float, low_precision: bool) -> None:
    """By Cholesky QR. Components found as A @ v / s show the true error of v in their overlaps."""
    overlaps = CPU.syrk(components.T, FLOAT64).astype(F64)
    error = abs(overlaps - np.eye(len(components))).max(initial=0.0)
    if not error <= (tol if low_precision else _MAX_OVERLAP):
        raise PrecisionError("the components are not orthonormal")
    if error > max(tol / 100, 8 * np.finfo(components.dtype).eps):
        _combine(components, 0, np.linalg.inv(np.linalg.cholesky(overlaps)))


def complete(components: HostArray, n_found: int) -> None:
    """Fill the rows from `n_found` on with the same null components as `conventions.null_components` gives."""
    random = conventions.null_random()
    for row in components[n_found:]:
        for block in _column_blocks(row[None]):
            block[:] = random.standard_normal(block.shape)
    for only_projects in True, False, False:  # Projecting first keeps cancellation out of the Cholesky factor.
        overlaps: Array = sum(block[n_found:].astype(F64) @ block.T for block in _column_blocks(components))
        with_found = overlaps[:, :n_found]
        among_new = overlaps[:, n_found:]
        weights = np.hstack([-with_found, np.eye(len(among_new))])
        if not only_projects:
            weights = np.linalg.solve(np.linalg.cholesky(among_new - with_found @ with_found.T), weights)
        _combine(components, n_found, weights)


def _combine(rows: HostArray, first: int, weights: HostArray) -> None:
    """Replace the rows from `first` on by these combinations of all the rows."""
    for block in _column_blocks(rows):
        block[first:] = weights @ block
