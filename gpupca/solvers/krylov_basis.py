"""The orthonormal basis of a block Krylov space, with the operator's projection on it."""

import numpy as np

from gpupca._types import Array, HostArray
from gpupca.backends.protocol import Backend
from gpupca.errors import PrecisionError

_MAX_ROUNDS = 8
_WELL_CONDITIONED = 1e-2  # the least eigenvalue of a block's Gram matrix, over the largest, that needs no more rounds
_RANK_FLOOR = 1e-15
_RESTART_COLUMNS = 1024  # at a time, at least


class Basis:
    """Vectors are rows, so that any run of them is contiguous. Small matrices stay on the host."""

    def __init__(self, backend: Backend, capacity: int, locked: Array, random: np.random.Generator) -> None:
        """The basis is kept orthogonal to the rows of `locked`."""
        self.backend = backend
        self.random = random
        self._n_locked, self.dim = locked.shape
        self.max_size = self.dim - self._n_locked
        self._rows = backend.xp.empty((self._n_locked + min(capacity, self.max_size), self.dim))
        self._rows[: self._n_locked] = locked
        self.projection = np.zeros((0, 0))
        self._recent = 0  # By the three-term recurrence, the newest product lies in the vectors from here on.

    def __len__(self) -> int:
        return len(self.projection)

    def _rows_from(self, start: int) -> Array:
        return self._rows[start : self._n_locked + len(self)]

    def random_block(self, size: int) -> Array:
        """New orthonormal rows. They are drawn on the host, so that every device gets the same."""
        return self._orthonormalised(self._gaussian(size))

    def _gaussian(self, size: int) -> Array:
        return self.backend.asarray(self.random.standard_normal((size, self.dim), np.float32), np.float64)

    def extend(self, block: Array, product: Array) -> tuple[Array, HostArray]:
        """Take in a block and the operator's product with it, which is overwritten.

        Returns the next block, and the coordinates in it of the part of the product that is outside the basis.
        """
        to_host = self.backend.to_host
        old = len(self)
        size = len(block)
        self._rows[self._n_locked + old : self._n_locked + old + size] = block
        self.projection = np.pad(self.projection, (0, size))
        for _ in range(2 if self._n_locked else 0):  # What is left of the locked vectors grows up to 1e24-fold a pass.
            self._project_out(product, self._rows[: self._n_locked])

        # Clearing the recent rows first leaves only rounding for the one sweep over the whole basis.
        columns = np.zeros((size, len(self)))
        recent = self._rows_from(self._n_locked + self._recent)
        columns[:, self._recent :] = to_host(self._project_out(product, recent))
        columns += to_host(self._project_out(product, self._rows_from(0)))[:, self._n_locked :]
        if not np.isfinite(columns).all():
            raise PrecisionError("the products overflow")
        self.projection[old:] = columns
        self.projection[:, old:] = columns.T
        self._recent = old

        room = self.max_size - len(self)
        block = self._orthonormalised(product.copy(), is_projected=True) if room >= size else self.random_block(room)
        return block, to_host(self.backend.matmul(block, product.T))

    def _orthonormalised(self, block: Array, is_projected: bool = False) -> Array:
        """By SVQB (Stathopoulos and Wu, 2002), repeated until a round shrinks nothing much."""
        if not len(block):
            return block
        for _ in range(_MAX_ROUNDS):
            block /= float(abs(block).max()) or 1.0
            removed = 0.0 if is_projected else float((self._project_out(block, self._rows_from(0)) ** 2).sum())
            is_projected = False
            squares, rotation = np.linalg.eigh(self.backend.to_host(block @ block.T))
            floor = _RANK_FLOOR * (squares[-1] + removed) or 1.0
            block = self.backend.asarray((rotation / np.sqrt(np.maximum(squares, floor))).T) @ block
            if squares[0] > _WELL_CONDITIONED * (squares[-1] + removed):
                return block
            if n_lost := int(np.count_nonzero(squares <= floor)):  # The space is invariant: go on in new directions.
                block[:n_lost] += 1e-8 / self.dim**0.5 * self._gaussian(n_lost)
        raise PrecisionError("the Krylov basis could not be orthonormalised")

    def combine(self, coordinates: HostArray) -> Array:
        """The vectors, as rows, whose coordinates are these columns."""
        rotation = self.backend.asarray(np.ascontiguousarray(coordinates.T))
        return self.backend.matmul(rotation, self._rows_from(self._n_locked))

    def restart(self, values: HostArray, coordinates: HostArray) -> None:
        """Shrink to these Ritz pairs, in place."""
        rotation = self.backend.asarray(np.ascontiguousarray(coordinates.T))
        rows = self._rows_from(self._n_locked)
        step = max(self.dim // 8, _RESTART_COLUMNS)
        for start in range(0, self.dim, step):
            rows[: len(values), start : start + step] = self.backend.matmul(rotation, rows[:, start : start + step])
        self.projection = np.diag(values)
        self._recent = 0

    def _project_out(self, block: Array, rows: Array) -> Array:
        coordinates = self.backend.matmul(block, rows.T)
        block -= self.backend.matmul(coordinates, rows)
        return coordinates
