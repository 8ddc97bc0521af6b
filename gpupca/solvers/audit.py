"""Multiply blocks by themselves, and measure the rounding errors of the products on the data itself.

Repeated values round one way, and can be a hundred times worse than random ones, so no fixed figure would do.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpupca.backends.base import FLOAT32, FLOAT64, Array, Backend, Rung
from gpupca.solvers.rounding import Noise

_AUDIT_EVERY = 32  # blocks
_CHANGE = 0.25  # in a column's sum of squares, beyond which a block is unlike the last one audited
_MOST_SAMPLES = 4
_RUNS_PER_SAMPLE = 16  # at least, so that the samples cost little
_SHORT_FLOAT32 = replace(FLOAT32, run=64)  # Such short sums round far less than tensor cores truncate.


def audit_for(rung: Rung, length: int, seed: int) -> "Audit":
    return BiasAudit(rung, length, seed) if rung.run else Audit(rung)


class Audit:
    """For sums that round to nearest. Compares the diagonal of some products with sums that are rounded far less."""

    def __init__(self, rung: Rung) -> None:
        self.rung = rung
        self.error: Array = 0.0
        self.squares: Array = 0.0
        self._blocks = 0

    def multiply(self, backend: Backend, block: Array) -> Array:
        product = backend.cross(block, self.rung)
        if self.rung == FLOAT64:
            return product
        diagonal = product.diagonal()
        # A card audits every block, since to look at the diagonal would make the host wait.
        if backend.xp is not np or self._blocks % _AUDIT_EVERY == 0 or self._has_changed(diagonal):
            self._audited = backend.squares(block)
            self._relative = _ratio(diagonal - self._audited, self._audited)
        self.error += self._relative * diagonal
        self.squares += diagonal.astype(np.float64)
        self._blocks += 1
        return product

    def _has_changed(self, diagonal: Array) -> bool:
        return bool((abs(diagonal - self._audited) > _CHANGE * self._audited).any())

    def __add__(self, other: "Audit") -> "Audit":
        self.error += other.error
        self.squares += other.squares
        return self

    def correct(self, products: Array) -> None:
        """Remove from the summed products, in place, what is known of their error."""

    def noise(self, backend: Backend, norms: Array, excess: Callable[[], Array]) -> Noise:
        if self.rung == FLOAT64:
            return Noise.of_float64(norms)
        return Noise.of_float32(backend.xp, norms, _ratio(self.error, self.squares))


class BiasAudit(Audit):
    """For sums that truncate, as tensor cores' do, of values that may first be rounded to fewer bits.

    Truncation shrinks every entry by nearly the same share, which the exact diagonal shows and so removes.
    What that leaves is measured on a few runs of rows, which are multiplied again in finer arithmetic.
    Values are rounded stochastically, so that their errors are independent even where they repeat or lie on a grid.
    """

    def __init__(self, rung: Rung, length: int, seed: int) -> None:
        super().__init__(rung)
        self.rounding: Array = 0.0  # what `Backend.round` measures, summed over the blocks
        self.sample: Array = 0.0
        self.reference: Array = 0.0
        samples = min(max(length // (_RUNS_PER_SAMPLE * rung.run), 1), _MOST_SAMPLES)
        self._stride = -(-length // samples)
        self._seed, self._rows = seed, 0

    def multiply(self, backend: Backend, block: Array) -> Array:
        if self.rung.bits:
            self.rounding += backend.round(block, self.rung.bits, self._seed + self._rows)
        else:
            self.squares += backend.squares(block)
        for start in range(-self._rows % self._stride, len(block), self._stride):
            stop = min(start + self.rung.run, len(block))
            self._measure(backend, block[max(stop - self.rung.run, 0) : stop])
        self._rows += len(block)
        return backend.cross(block, self.rung)

    def _measure(self, backend: Backend, run: Array) -> None:
        finer = FLOAT64 if backend.speeds.has_fast_float64 else _SHORT_FLOAT32
        self.sample += backend.cross(run, self.rung).astype(np.float64, copy=False)
        self.reference += backend.cross(run.astype(finer.dtype), finer).astype(np.float64, copy=False)

    def __add__(self, other: "Audit") -> "Audit":
        assert isinstance(other, BiasAudit)
        self.rounding += other.rounding
        self.sample += other.sample
        self.reference += other.reference
        return super().__add__(other)

    def correct(self, products: Array) -> None:
        squares, change, _, residue = self._totals()
        rounded = squares + 2 * change + residue
        self.error = _ratio(products.diagonal() - rounded, rounded)
        # The residue is on the diagonal alone, so it is subtracted rather than scaled away.
        _rescale(products, squares + residue)
        products.ravel()[:: len(products) + 1] = squares

    def _totals(self) -> Array:
        return self.rounding if self.rung.bits else (self.squares, 0.0, 0.0, 0.0)

    def noise(self, backend: Backend, norms: Array, excess: Callable[[], Array]) -> Noise:
        xp, exact = backend.xp, self.reference.diagonal().copy()
        # Where the sample's diagonal errs otherwise than the whole's, its other entries may too.
        unexplained = self.error - _ratio(self.sample.diagonal() - exact, exact)
        _rescale(self.sample, exact)
        self.sample -= self.reference
        _scale(self.sample, _ratio(1.0, exact**0.5))
        noise = Noise.of_float32(xp, norms, unexplained)._replace(bias=self.sample.astype(np.float32))
        if not self.rung.bits:
            return noise
        squares, change, variance, _ = self.rounding
        # Rows that repeat on other cards or workers round alike. The change then outgrows its deviation.
        deviation = xp.maximum(variance**0.5, abs(change) / 3)
        return noise._replace(inputs=norms * _ratio(deviation, squares), excess=excess())


def _ratio(top: Array, bottom: Array) -> Array:
    """0 where the bottom is."""
    return top * (bottom != 0) / (bottom + (bottom == 0))


def _scale(matrix: Array, factors: Array) -> None:
    matrix *= factors
    matrix *= factors[:, None]


def _rescale(matrix: Array, diagonal: Array) -> None:
    """Scale rows and columns alike, so that the matrix has this diagonal."""
    _scale(matrix, _ratio(diagonal, matrix.diagonal()) ** 0.5)
