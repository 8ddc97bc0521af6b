"""How far the rounding of a cross-product can have moved its eigenpairs.

Entry (a, b) is off by about `size[a] * size[b] * sqrt(correlation[a, b]**2 + floor)`: a running sum's rounding
grows with the sum, which stays small where two columns are unrelated. The sizes are measured on the data itself,
since repeated values round one way and can be a hundred times worse than random ones.
"""

from typing import Any, NamedTuple

from gpupca.backends.base import FLOAT64, Array, Backend, Rung

LEAST_REST = 1e-5  # the least share of the variance that float32 products can tell is left out
_SAFETY = 3.0
_UNRELATED = 1 / 64  # squared size of an unrelated pair's running sums, relative to a column's own
_AUDIT_EVERY = 32
_RUNG_TEST_ROWS = 4096
_FLOAT64_ERROR = 32 * 2.0**-53  # nothing finer is at hand to measure it against


class Noise(NamedTuple):
    norms: Array  # of the columns as they were multiplied
    relative: Array  # error of each diagonal entry, as a share of it
    floor: float = _UNRELATED

    @classmethod
    def of_float64(cls, norms: Array) -> "Noise":
        return cls(norms, 0 * norms + _FLOAT64_ERROR)

    def of(self, columns: Array) -> "Noise":
        return Noise(self.norms[columns], self.relative[columns], self.floor)


class Audit:
    """Checks the diagonal of a few products against sums that are rounded far less."""

    def __init__(self, rung: Rung, error: Array = 0.0, exact: Array = 0.0) -> None:
        self.rung, self.error, self.exact = rung, error, exact
        self._seen = 0

    def watch(self, backend: Backend, block: Array, product: Array) -> None:
        # Where a rung rounds its inputs, one outlying row can carry the whole error.
        rounds_inputs = self.rung.error and self.rung.dtype.itemsize == 4
        if rounds_inputs or (self.rung != FLOAT64 and self._seen % _AUDIT_EVERY == 0):
            exact = backend.squares(block)
            self.error, self.exact = self.error + (product.diagonal() - exact), self.exact + exact
        self._seen += 1

    def __add__(self, other: "Audit") -> "Audit":
        return Audit(self.rung, self.error + other.error, self.exact + other.exact)

    def noise(self, backend: Backend, norms: Array, rows: int) -> Noise:
        xp = backend.xp
        if self.rung == FLOAT64:
            return Noise.of_float64(norms)
        measured = abs(self.error) / (self.exact + (self.exact == 0))
        # One column's error can be small by luck, and few columns say little about the rest.
        shares = norms**2 / (float((norms**2).sum()) or 1.0)
        typical = max(float((shares * measured**2).sum()) ** 0.5, 2.0**-24 * (1 + 64 / len(norms)))
        inputs = self.rung.error * (_RUNG_TEST_ROWS / rows) ** 0.5
        return Noise(norms, xp.maximum(measured, typical), _UNRELATED + (inputs / typical) ** 2)


def pair_errors(backend: Backend, matrix: Array, noise: Noise, values: Array, vectors: Array) -> tuple[Array, Array]:
    """The error of each singular value and its vector, and the smallest value that the noise lets one see.

    To first order, an error E mixes vector j into vector i by (v[j] @ E @ v[i]) / (s[i]**2 - s[j]**2).
    """
    xp = backend.xp
    unit, sizes, pattern = _variances(backend, matrix, noise)
    inside = vectors**2
    outside = xp.maximum(1 - inside.sum(axis=1), 0) * sizes
    inside *= sizes[:, None]
    spread, spread_outside = backend.matmul(pattern, inside), pattern @ outside
    couplings = backend.matmul(inside.T, spread)  # variance of v[j] @ E @ v[i]
    blur = couplings.diagonal() ** 0.25
    seen = xp.maximum(values / unit, blur)
    variance = (couplings / (seen[:, None] + seen) ** 2).sum(axis=0) + (outside @ spread) / seen**2
    # A direction left out must not be larger than the last one kept.
    variance[-1] = xp.maximum(variance[-1], (outside * spread_outside).max() / seen[-1] ** 2)
    return _SAFETY * unit * variance**0.5, unit * blur


def float64_errors(xp: Any, values: Array, residuals: Array) -> Array:
    """A cruder estimate for stacks of float64 products of trace 1: as if all their errors fell on each pair."""
    misfit = _SAFETY * _FLOAT64_ERROR + residuals
    return xp.minimum(misfit / values, misfit**0.5)


def largest_scaled_error(backend: Backend, matrix: Array, noise: Noise) -> float:
    """The spectral norm of the error once each column is divided by its norm."""
    relative = noise.relative * (noise.norms > 0)
    return 2 * _SAFETY * float((relative * (_variances(backend, matrix, noise)[2] @ relative)).max()) ** 0.5


def _variances(backend: Backend, matrix: Array, noise: Noise) -> tuple[float, Array, Array]:
    """Entry (a, b) has an error of variance `unit**4 * sizes[a] * sizes[b] * pattern[a, b]`."""
    xp = backend.xp
    norms = xp.maximum(noise.norms, xp.abs(matrix.diagonal()) ** 0.5)
    unit = float(norms.max()) or 1.0
    inverse = (norms > 0) / (norms + (norms == 0))
    pattern = matrix * inverse
    pattern *= inverse[:, None]
    uncentred = xp.maximum(1 - pattern.diagonal(), 0)  # the share of a column that was its shift's miss
    pattern *= pattern
    pattern += noise.floor + (uncentred[:, None] * uncentred if float((uncentred * (norms > 0)).max()) > 0.1 else 0)
    return unit, noise.relative * (norms / unit) ** 2, pattern
