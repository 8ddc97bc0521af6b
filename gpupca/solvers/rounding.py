"""How far the rounding of a cross-product can have moved its eigenpairs. `audit.py` measures the sizes.

Three errors add up:
- Sums that round to nearest leave entry (a, b) off by about `size[a] * size[b] * sqrt(correlation[a, b]**2 + floor)`:
  a running sum's rounding grows with the sum, which stays small where two columns are unrelated.
- Sums that truncate leave a bias, which does not fall with more rows.
- Values that were rounded before they were multiplied are a random perturbation of the data matrix.
"""

from typing import Any, NamedTuple

from gpupca.backends.base import FLOAT64, Array, Backend, Rung

LEAST_REST = 50  # times the `resolution`: the least share of the variance that can be told to be left out
_SAFETY = 3.0
_BIAS_SAFETY = 2.0  # less, since a sample of runs also has noise that the whole averages away
_POWER_STEPS = 8
_UNRELATED = 1 / 64  # squared size of an unrelated pair's running sums, relative to a column's own
_FLOAT64_ERROR = 32 * 2.0**-53  # nothing finer is at hand to measure it against


class Noise(NamedTuple):
    norms: Array  # of the columns as they were multiplied
    relative: Array  # random error of each diagonal entry, as a share of it
    bias: Array | None = None  # of each entry, as a share of the product of its columns' norms
    inputs: Array | None = None  # deviation of the error in one rounded value of each column
    excess: Array | None = None  # with `inputs`: what was multiplied has the scatter `matrix + outer(excess, excess)`

    @classmethod
    def of_float64(cls, norms: Array) -> "Noise":
        return cls(norms, 0 * norms + _FLOAT64_ERROR)

    @classmethod
    def of_float32(cls, xp: Any, norms: Array, measured: Array) -> "Noise":
        """One column's error can be small by luck, and few columns say little about the rest."""
        shares = norms**2 / (float((norms**2).sum()) or 1.0)
        typical = max(float((shares * measured**2).sum()) ** 0.5, 2.0**-24 * (1 + 64 / len(norms)))
        return cls(norms, xp.maximum(abs(measured), typical))

    def of(self, columns: Array) -> "Noise":
        def part(array: Array) -> Array:
            return array[columns] if array.ndim == 1 else array[columns[:, None], columns]

        return Noise(*(None if array is None else part(array) for array in self))


def resolution(rung: Rung) -> float:
    """How well its products know the share of the variance that some components hold."""
    return 0.0 if rung == FLOAT64 else 2e-7 + rung.error / 2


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
    variance *= _SAFETY**2
    if noise.bias is not None:
        variance += _bias_errors(backend, noise.bias, noise.norms / unit, seen, vectors) ** 2
    if noise.inputs is not None:
        variance += _input_errors(backend, matrix, noise, unit, seen, vectors) ** 2
    return unit * variance**0.5, unit * blur


def _bias_errors(backend: Backend, bias: Array, norms: Array, values: Array, vectors: Array) -> Array:
    xp = backend.xp
    images = norms[:, None] * backend.matmul(bias, (norms[:, None] * vectors).astype(bias.dtype))
    couplings = backend.matmul(vectors.T, images)
    inside = ((couplings / (values[:, None] + values)) ** 2).sum(axis=0)
    outside = ((images - backend.matmul(vectors, couplings)) ** 2).sum(axis=0) / values**2
    return _BIAS_SAFETY * xp.sqrt(inside + outside)


def _input_errors(backend: Backend, matrix: Array, noise: Noise, unit: float, values: Array, vectors: Array) -> Array:
    """The error is B.T @ D + D.T @ B for independent errors D in the block B, so the variance of v[j] @ E @ v[i]
    is `energy[j] * along[i] + energy[i] * along[j]`."""
    assert noise.inputs is not None and noise.excess is not None
    xp, variances, excess = backend.xp, (noise.inputs / unit) ** 2, noise.excess / unit
    energy = values**2 + (excess @ vectors) ** 2
    along = variances @ vectors**2
    couplings = energy[:, None] * along
    terms = (couplings + couplings.T) / (values[:, None] + values) ** 2
    inside = terms.sum(axis=0) + terms.diagonal()  # The two halves of v[i] @ E @ v[i] are equal, not independent.
    # The pairs that are left out are taken to have equal values.
    energy_outside = xp.maximum(matrix.trace() / unit**2 + excess @ excess - energy.sum(), 0)
    along_outside = xp.maximum(variances.sum() - along.sum(), 0)
    typical = xp.minimum(xp.sqrt(energy_outside / max(len(matrix) - len(values), 1)), values[-1])
    outside = (energy_outside * along + energy * along_outside) / (values + typical) ** 2
    return _input_safety(variances) * xp.sqrt(inside + outside)


def _input_safety(variances: Array) -> Array:
    """A sum of squares over many columns is near its mean, but one over a few can be far above it."""
    return 1.2 + 2 * (variances**2).sum() ** 0.5 / (variances.sum() + 1e-300)


def float64_errors(xp: Any, values: Array, residuals: Array) -> Array:
    """A cruder estimate for stacks of float64 products of trace 1: as if all their errors fell on each pair."""
    misfit = _SAFETY * _FLOAT64_ERROR + residuals
    return xp.minimum(misfit / values, misfit**0.5)


def largest_errors(backend: Backend, matrix: Array, noise: Noise, units: Array) -> tuple[float, float]:
    """Once each column is divided by its unit: the spectral norm of the sums' error, and the error that the rounding
    of the values leaves in any singular pair."""
    xp = backend.xp
    shares = noise.norms / (units + (units == 0))
    sizes = noise.relative * shares**2
    sums = 2 * _SAFETY * float((sizes * (_variances(backend, matrix, noise)[2] @ sizes)).max()) ** 0.5
    if noise.bias is not None:
        sums += _BIAS_SAFETY * _spectral_norm(backend, noise.bias, shares)
    if noise.inputs is None:
        return sums, 0.0
    variances = (noise.inputs / (units + (units == 0))) ** 2
    return sums, float(_input_safety(variances) * xp.sqrt(len(units) * variances.max()))


def _spectral_norm(backend: Backend, matrix: Array, factors: Array) -> float:
    """Of the matrix with its rows and columns multiplied by the factors, by power iteration."""
    xp = backend.xp
    vector = xp.sin(xp.arange(1.0, len(matrix) + 1))
    for _ in range(_POWER_STEPS):
        vector /= xp.linalg.norm(vector) + 1e-300
        vector = factors * backend.matmul(matrix, (factors * vector).astype(matrix.dtype))
    return float(xp.linalg.norm(vector))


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
    pattern += _UNRELATED + (uncentred[:, None] * uncentred if float((uncentred * (norms > 0)).max()) > 0.1 else 0)
    return unit, noise.relative * (norms / unit) ** 2, pattern
