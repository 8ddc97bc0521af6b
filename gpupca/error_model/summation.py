"""The error of sums that round to nearest, and what it does to eigenpairs.

The model is probabilistic, as in Higham and Mary, "A new approach to probabilistic rounding error analysis" (2019).
Entry (a, b) of the scatter matrix has an independent error with the standard deviation

    sqrt(size[a] * size[b] * (correlation[a, b]**2 + 1/64))

because a running sum's rounding grows with the sum, which stays small where two columns are unrelated. `size[a]` is the
error of diagonal entry a. It is measured on the data, since repeated values all round the same way, and can be a
hundred times worse than random ones.

First-order perturbation theory then gives the error of each pair: an error E in the matrix moves singular value i by
`v[i] @ E @ v[i] / (2 s[i])`, and mixes vector j into vector i by `v[j] @ E @ v[i] / (s[i]**2 - s[j]**2)`. The accuracy
promise weighs that mixing by `s[i] - s[j]`, so every term has the form `v[j] @ E @ v[i] / (s[i] + s[j])`.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from gpupca._types import Array
from gpupca.backends.protocol import FLOAT64, Backend, Precision

MIN_TAIL = 50  # times `ratio_resolution`: the least ratio of the variance that can be measured as left out
_SAFETY = 3.0  # standard deviations
_UNRELATED = 1 / 64  # squared size of an unrelated pair's running sums, relative to a column's own
_FLOAT32_EPS = 2.0**-24
_FLOAT64_ERROR = 32 * 2.0**-53  # assumed, since nothing finer is at hand to measure it against
_FLOAT32_RESOLUTION = 2e-7
_FEW_COLUMNS = 64  # With fewer, their measured errors may all be small by luck.
_POOR_SHIFT = 0.1  # of a column's sum of squares, if that much was the distance from its shift to its mean
_SAMPLE_EVERY = 32  # blocks
_SAMPLE_AFTER_CHANGE = 0.25  # in any column's sum of squares


@dataclass(frozen=True, eq=False)
class RoundingError:
    """The error of a (dim, dim) scatter matrix."""

    norms: Array  # (dim,), of the columns as they were multiplied
    relative: Array  # (dim,), the error of each diagonal entry over that entry

    @staticmethod
    def of_float64(norms: Array) -> "RoundingError":
        return RoundingError(norms, 0 * norms + _FLOAT64_ERROR)

    def restricted(self, columns: Array) -> Self:
        """The error of the submatrix of these rows and columns."""

        def part(array: Array) -> Array:
            return array[columns] if array.ndim == 1 else array[columns[:, None], columns]

        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: part(array) for name, array in arrays.items() if array is not None})

    def of_pairs(self, backend: Backend, matrix: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
        """The error of each singular pair, (k,), and the noise floor: the least value that its direction can show."""
        xp = backend.xp
        unit, sizes, pattern = self._variances(backend, matrix)
        inside = vectors**2
        outside = xp.maximum(1 - inside.sum(axis=1), 0) * sizes  # for all the vectors that were not computed
        inside *= sizes[:, None]
        spread = backend.matmul(pattern, inside)
        couplings = backend.matmul(inside.T, spread)  # (k, k), the variance of v[j] @ E @ v[i]
        noise_floor = couplings.diagonal() ** 0.25
        values = xp.maximum(values / unit, noise_floor)
        variance = (couplings / (values[:, None] + values) ** 2).sum(axis=0) + (outside @ spread) / values**2
        # Nor may the error lift a direction that was left out above the last one kept.
        variance[-1] = xp.maximum(variance[-1], (outside * (pattern @ outside)).max() / values[-1] ** 2)
        variance = _SAFETY**2 * variance + self._other_variance(backend, matrix, unit, values, vectors)
        return unit * variance**0.5, unit * noise_floor

    def _other_variance(self, backend: Backend, matrix: Array, unit: float, values: Array, vectors: Array) -> Array:
        """The square of what a subclass's errors add to each pair. `values` and the result are in this unit."""
        return 0.0

    def bounds(self, backend: Backend, matrix: Array, units: Array) -> tuple[float, float]:
        """For pairs that are not known yet, once each column is divided by its unit.

        Returns the spectral norm of the sums' error, and the error that rounded inputs leave in any singular pair.
        """
        sizes = self.relative * divided(self.norms, units) ** 2
        pattern = self._variances(backend, matrix)[2]
        return 2 * _SAFETY * float((sizes * (pattern @ sizes)).max()) ** 0.5, 0.0

    def _variances(self, backend: Backend, matrix: Array) -> tuple[float, Array, Array]:
        """Entry (a, b) has an error of variance `unit**4 * sizes[a] * sizes[b] * pattern[a, b]`."""
        xp = backend.xp
        norms = xp.maximum(self.norms, xp.abs(matrix.diagonal()) ** 0.5)
        unit = float(norms.max()) or 1.0
        inverse = divided(1.0, norms)
        pattern = matrix * inverse
        pattern *= inverse[:, None]
        # Columns that were multiplied with part of their mean in them were more correlated than they are now.
        uncentred = xp.maximum(1 - pattern.diagonal(), 0) * (norms > 0)
        pattern *= pattern
        pattern += _UNRELATED + (uncentred[:, None] * uncentred if float(uncentred.max()) > _POOR_SHIFT else 0)
        return unit, self.relative * (norms / unit) ** 2, pattern


class RoundingSample:
    """Measures that error, by comparing the diagonal of some blocks' products with sums that are rounded far less."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.diagonal_error: Array = 0.0
        self.squares: Array = 0.0
        self._n_blocks = 0

    def before_product(self, backend: Backend, block: Array) -> None:
        """Tensor cores need this step, and these sums do not."""

    def after_product(self, backend: Backend, block: Array, product: Array) -> None:
        if self.precision == FLOAT64:
            return
        diagonal = product.diagonal()
        # A GPU samples every block, since to look at the diagonal would make the host wait.
        if backend.xp is not np or self._n_blocks % _SAMPLE_EVERY == 0 or self._has_changed(diagonal):
            self._sampled = backend.squares(block)
            self._relative = divided(diagonal - self._sampled, self._sampled)
        self.diagonal_error += self._relative * diagonal
        self.squares += diagonal.astype(np.float64)
        self._n_blocks += 1

    def _has_changed(self, diagonal: Array) -> bool:
        return bool((abs(diagonal - self._sampled) > _SAMPLE_AFTER_CHANGE * self._sampled).any())

    def merge(self, other: Self) -> None:
        self.diagonal_error += other.diagonal_error
        self.squares += other.squares

    def correct(self, products: Array) -> None:
        """Remove from the summed products, in place, what is known of their error: here, nothing."""

    def error(self, backend: Backend, norms: Array, excess: Array) -> RoundingError:
        """The blocks had these column norms. Their scatter matrix was the final one plus `outer(excess, excess)`."""
        if self.precision == FLOAT64:
            return RoundingError.of_float64(norms)
        return RoundingError(norms, at_least_typical(backend.xp, divided(self.diagonal_error, self.squares), norms))


def at_least_typical(xp: Any, relative: Array, norms: Array) -> Array:
    """One column's measured error can be small by luck, so each is raised to the root mean square of all."""
    weights = norms**2 / (float((norms**2).sum()) or 1.0)
    typical = float((weights * relative**2).sum()) ** 0.5
    return xp.maximum(abs(relative), max(typical, _FLOAT32_EPS * (1 + _FEW_COLUMNS / len(norms))))


def ratio_resolution(precision: Precision) -> float:
    """How well its products know the ratio of the variance that some components explain."""
    return 0.0 if precision == FLOAT64 else _FLOAT32_RESOLUTION + precision.error / 2


def float64_errors(xp: Any, values: Array, residuals: Array) -> Array:
    """A cruder estimate, for stacks of float64 products of trace 1: as if all their errors fell on each pair."""
    misfit = _SAFETY * _FLOAT64_ERROR + residuals
    return xp.minimum(misfit / values, misfit**0.5)


def divided(top: Array, bottom: Array) -> Array:
    """0 where the bottom is 0."""
    return top * (bottom != 0) / (bottom + (bottom == 0))
