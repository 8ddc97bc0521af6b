"""The orthonormal basis of a block Krylov space, with the operator's projection on it."""

import numpy as np

from gpupca.backends.base import Array, Backend
from gpupca.errors import PrecisionError


class Basis:
    """Vectors are rows, so that any run of them is contiguous. Small matrices stay on the host."""

    def __init__(self, backend: Backend, capacity: int, locked: Array, random: np.random.Generator) -> None:
        """The basis is kept at right angles to the rows of `locked`."""
        self.backend, self.random = backend, random
        self.order, self._locked = locked.shape[1], len(locked)
        self.room = self.order - self._locked
        self._rows = backend.xp.empty((self._locked + min(capacity, self.room), self.order))
        self._rows[: self._locked] = locked
        self.projection = np.zeros((0, 0))
        self._recent = 0  # the product of the newest block lies, but for rounding, in the rows from here on

    def __len__(self) -> int:
        return len(self.projection)

    def _run(self, start: int) -> Array:
        return self._rows[start : self._locked + len(self)]

    def random_block(self, count: int) -> Array:
        """New orthonormal rows. They are drawn on the host, so that every device gets the same."""
        return self._orthonormal(self._noise(count))

    def _noise(self, count: int) -> Array:
        return self.backend.asarray(self.random.standard_normal((count, self.order), np.float32), np.float64)

    def extend(self, block: Array, product: Array) -> tuple[Array, Array]:
        """Take in a block and the operator's product with it, which is overwritten.

        Returns the next block, and the coordinates in it of what the basis misses of the product.
        """
        old, count, to_host = len(self), len(block), self.backend.to_host
        self._rows[self._locked + old : self._locked + old + count] = block
        self.projection = np.pad(self.projection, (0, count))
        for _ in range(2 if self._locked else 0):  # What is left of them grows up to 1e24-fold a pass.
            self._project_out(product, self._rows[: self._locked])
        # Clearing the recent rows first leaves only rounding for the one sweep over the whole basis.
        columns = np.zeros((count, len(self)))
        columns[:, self._recent :] = to_host(self._project_out(product, self._run(self._locked + self._recent)))
        columns += to_host(self._project_out(product, self._run(0)))[:, self._locked :]
        if not np.isfinite(columns).all():
            raise PrecisionError("the products overflow")
        self.projection[old:], self.projection[:, old:] = columns, columns.T
        self._recent = old
        following = min(count, self.room - len(self))
        block = self._orthonormal(product.copy(), True) if following == count else self.random_block(following)
        return block, to_host(self.backend.matmul(block, product.T))

    def _orthonormal(self, block: Array, projected: bool = False) -> Array:
        """Repeat until a round has shrunk nothing much: only then is what it leaves more than rounding."""
        for attempt in range(8 if len(block) else 0):
            block /= float(abs(block).max()) or 1.0
            before = 0.0
            if attempt or not projected:
                before = float((self._project_out(block, self._run(0)) ** 2).sum())
            sizes, turn = np.linalg.eigh(self.backend.to_host(block @ block.T))
            floor = 1e-15 * (sizes[-1] + before) or 1.0
            block = self.backend.asarray((turn / np.sqrt(np.maximum(sizes, floor))).T) @ block
            if sizes[0] > 1e-2 * (sizes[-1] + before):
                return block
            if lost := int(np.count_nonzero(sizes <= floor)):  # The space has closed: go on in fresh directions.
                block[:lost] += 1e-8 / self.order**0.5 * self._noise(lost)
        if len(block):
            raise PrecisionError("the Krylov basis could not be orthonormalised")
        return block

    def combine(self, coordinates: Array) -> Array:
        """The vectors, as rows, whose coordinates are these columns."""
        return self.backend.matmul(self.backend.asarray(np.ascontiguousarray(coordinates.T)), self._run(self._locked))

    def restart(self, values: Array, coordinates: Array) -> None:
        """Shrink to these Ritz pairs, in place."""
        turn, rows = self.backend.asarray(np.ascontiguousarray(coordinates.T)), self._run(self._locked)
        step = max(self.order // 8, 1024)
        for start in range(0, self.order, step):
            rows[: len(values), start : start + step] = self.backend.matmul(turn, rows[:, start : start + step])
        self.projection, self._recent = np.diag(values), 0

    def _project_out(self, block: Array, rows: Array) -> Array:
        coordinates = self.backend.matmul(block, rows.T)
        block -= self.backend.matmul(coordinates, rows)
        return coordinates
