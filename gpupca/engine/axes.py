"""The last steps on a model's axes, in place and a piece at a time, since wide ones may fill most of memory."""

from collections.abc import Iterator

import numpy as np

from gpupca.backends.base import FLOAT64, Array
from gpupca.backends.cpu import CPU
from gpupca.errors import PrecisionError
from gpupca.model import rules
from gpupca.sources.dtypes import F64

_PIECE = 2**17  # values


def _column_pieces(axes: Array) -> Iterator[Array]:
    step = max(_PIECE // max(len(axes), 1), len(axes))
    return (axes[:, start : start + step] for start in range(0, axes.shape[1], step))


def orthonormalise(axes: Array, tol: float, coarse: bool) -> None:
    """Axes found as A.T @ u / s show the real error of u in their overlaps. Weak ones lean towards strong ones."""
    overlaps = CPU.cross(axes.T, FLOAT64).astype(F64)
    skew = abs(overlaps - np.eye(len(axes))).max(initial=0.0)
    if not skew <= (tol if coarse else 0.1):
        raise PrecisionError("the axes are not orthonormal")
    if skew > max(tol / 100, 8 * np.finfo(axes.dtype).eps):
        _mix(axes, 0, np.linalg.inv(np.linalg.cholesky(overlaps)))


def _mix(axes: Array, first: int, weights: Array) -> None:
    """Replace the rows from `first` on by these combinations of all the rows."""
    for piece in _column_pieces(axes):
        piece[first:] = weights @ piece


def finish(axes: Array, found: int, dead: Array) -> None:
    """Clear the `dead` columns, make the rows from `found` on into null axes, and fix every sign."""
    if dead.any():
        axes[:found, dead] = 0
    if found < len(axes):
        _complete(axes, found)
    step = max(_PIECE // axes.shape[1], 1)
    for start in range(0, len(axes), step):
        axes[start : start + step] *= rules.signs(np, axes[start : start + step])


def _complete(axes: Array, found: int) -> None:
    """The same rows as `rules.null_axes` gives, by Gram-Schmidt on overlaps."""
    random = rules.null_random()
    for row in axes[found:]:
        for piece in _column_pieces(row[None]):
            piece[:] = random.standard_normal(piece.shape)
    for projects_only in True, False, False:  # Projecting first keeps cancellation out of the Cholesky factor.
        overlaps: Array = sum(piece[found:].astype(F64) @ piece.T for piece in _column_pieces(axes))
        along, among = overlaps[:, :found], overlaps[:, found:]
        weights = np.hstack([-along, np.eye(len(among))])
        if not projects_only:
            weights = np.linalg.solve(np.linalg.cholesky(among - along @ along.T), weights)
        _mix(axes, found, weights)
