"""The two errors that tensor cores add to those of `summation.py`.

Their sums truncate (Fasi, Higham, Mikaitis and Pranesh, "Numerical behavior of NVIDIA tensor cores", 2021). That is a
bias, which does not fall with more rows. It shrinks every entry by nearly the same factor, so scaling the product to
its exact diagonal removes most of it. The rest is measured on a few runs of rows, multiplied again in higher precision.

TF32 also keeps only 11 bits of each input. Stochastic rounding makes those errors independent even where values repeat
or lie on a grid. They are then a random perturbation D of the data B, and the product's error is B.T @ D + D.T @ B.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpupca._types import Array
from gpupca.backends.protocol import FLOAT32, FLOAT64, Backend, Precision
from gpupca.error_model.summation import RoundingError, RoundingSample, at_least_typical, divided

_BIAS_SAFETY = 2.0  # A sample of runs already overstates it, by noise that the whole averages away.
_POWER_STEPS = 8
_MAX_SAMPLED_RUNS = 4
_RUNS_PER_SAMPLE = 16  # at least, so that the sample costs little
_SHORT_FLOAT32 = replace(FLOAT32, run=64)  # Such short sums round far less than tensor cores truncate.


@dataclass(frozen=True, eq=False)
class TensorCoreError(RoundingError):
    bias: Array  # (dim, dim), of each entry, over the product of its columns' norms
    input_std: Array | None  # (dim,), of the error in one rounded value of each column
    excess: Array  # (dim,); the scatter matrix of what was multiplied is the final one plus outer(excess, excess)

    def _other_variance(self, backend: Backend, matrix: Array, unit: float, values: Array, vectors: Array) -> Array:
        variance = self._bias_errors(backend, unit, values, vectors) ** 2
        if self.input_std is not None:
            variance += _input_errors(backend, matrix.trace() / unit**2, self, unit, values, vectors) ** 2
        return variance

    def _bias_errors(self, backend: Backend, unit: float, values: Array, vectors: Array) -> Array:
        norms = self.norms[:, None] / unit
        images = norms * backend.matmul(self.bias, (norms * vectors).astype(self.bias.dtype))  # E @ V
        couplings = backend.matmul(vectors.T, images)
        inside = ((couplings / (values[:, None] + values)) ** 2).sum(axis=0)
        outside = ((images - backend.matmul(vectors, couplings)) ** 2).sum(axis=0) / values**2
        return _BIAS_SAFETY * backend.xp.sqrt(inside + outside)

    def bounds(self, backend: Backend, matrix: Array, units: Array) -> tuple[float, float]:
        of_sums = super().bounds(backend, matrix, units)[0]
        of_sums += _BIAS_SAFETY * _spectral_norm(backend, self.bias, divided(self.norms, units))
        if self.input_std is None:
            return of_sums, 0.0
        variances = divided(self.input_std, units) ** 2
        return of_sums, float(_input_safety(variances) * backend.xp.sqrt(len(units) * variances.max()))


def _input_errors(
    backend: Backend, trace: Array, error: TensorCoreError, unit: float, values: Array, vectors: Array
) -> Array:
    """`v[j] @ E @ v[i]` has the variance `signal[j] * noise[i] + signal[i] * noise[j]`.

    `signal[i]` is the squared norm of B @ v[i], and `noise[i]` is the variance of one entry of D @ v[i].
    """
    assert error.input_std is not None
    xp = backend.xp
    variances = (error.input_std / unit) ** 2
    excess = error.excess / unit
    signal = values**2 + (excess @ vectors) ** 2
    noise = variances @ vectors**2
    couplings = signal[:, None] * noise
    terms = (couplings + couplings.T) / (values[:, None] + values) ** 2
    inside = terms.sum(axis=0) + terms.diagonal()  # The two halves of v[i] @ E @ v[i] are equal, not independent.

    # The pairs that were not computed are taken to have equal values.
    signal_outside = xp.maximum(trace + excess @ excess - signal.sum(), 0)
    noise_outside = xp.maximum(variances.sum() - noise.sum(), 0)
    typical = xp.minimum(xp.sqrt(signal_outside / max(len(vectors) - len(values), 1)), values[-1])
    outside = (signal_outside * noise + signal * noise_outside) / (values + typical) ** 2
    return _input_safety(variances) * xp.sqrt(inside + outside)


def _input_safety(variances: Array) -> Array:
    """1.2 + 2 / sqrt(degrees of freedom): a chi-squared variable with many is near its mean, but not one with few."""
    return 1.2 + 2 * (variances**2).sum() ** 0.5 / (variances.sum() + 1e-300)


def _spectral_norm(backend: Backend, matrix: Array, factors: Array) -> float:
    """Of the matrix with its rows and columns multiplied by the factors, by power iteration."""
    xp = backend.xp
    vector = xp.sin(xp.arange(1.0, len(matrix) + 1))
    for _ in range(_POWER_STEPS):
        vector /= xp.linalg.norm(vector) + 1e-300
        vector = factors * backend.matmul(matrix, (factors * vector).astype(matrix.dtype))
    return float(xp.linalg.norm(vector))


class TensorCoreSample(RoundingSample):
    """Rounds the blocks, and measures both errors. `n_rows` is how many all the blocks have."""

    def __init__(self, precision: Precision, n_rows: int, seed: int) -> None:
        super().__init__(precision)
        self.rounding: Array = 0.0  # what `Backend.round` returns, summed over the blocks
        self.sample: Array = 0.0  # the products of the sampled runs
        self.reference: Array = 0.0  # the same in higher precision
        n_runs = min(max(n_rows // (_RUNS_PER_SAMPLE * precision.run), 1), _MAX_SAMPLED_RUNS)
        self._stride = -(-n_rows // n_runs)
        self._seed = seed
        self._rows_seen = 0

    def before_product(self, backend: Backend, block: Array) -> None:
        if self.precision.bits:
            self.rounding += backend.round(block, self.precision.bits, self._seed + self._rows_seen)
        else:
            self.squares += backend.squares(block)

    def after_product(self, backend: Backend, block: Array, product: Array) -> None:
        higher = FLOAT64 if backend.speeds.has_fast_float64 else _SHORT_FLOAT32
        for start in range(-self._rows_seen % self._stride, len(block), self._stride):
            stop = min(start + self.precision.run, len(block))
            run = block[max(stop - self.precision.run, 0) : stop]
            self.sample += backend.syrk(run, self.precision).astype(np.float64, copy=False)
            self.reference += backend.syrk(run.astype(higher.dtype), higher).astype(np.float64, copy=False)
        self._rows_seen += len(block)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.rounding += other.rounding
        self.sample += other.sample
        self.reference += other.reference

    def correct(self, products: Array) -> None:
        squares, cross_terms, _, error_squares = self.rounding if self.precision.bits else (self.squares, 0, 0, 0)
        rounded_squares = squares + 2 * cross_terms + error_squares
        self.diagonal_error = divided(products.diagonal() - rounded_squares, rounded_squares)
        # D.T @ D is nearly diagonal, so it is subtracted rather than scaled away.
        _scale_to_diagonal(products, squares + error_squares)
        products.ravel()[:: len(products) + 1] = squares

    def error(self, backend: Backend, norms: Array, excess: Array) -> RoundingError:
        xp = backend.xp
        exact = self.reference.diagonal().copy()
        # Where the sample's diagonal errs otherwise than the whole's, its other entries may too.
        unexplained = divided(self.sample.diagonal() - exact, exact) - self.diagonal_error
        _scale_to_diagonal(self.sample, exact)
        self.sample -= self.reference
        _scale(self.sample, divided(1.0, exact**0.5))
        relative = at_least_typical(xp, unexplained, norms)
        return TensorCoreError(norms, relative, self.sample.astype(np.float32), self._input_std(backend, norms), excess)

    def _input_std(self, backend: Backend, norms: Array) -> Array | None:
        if not self.precision.bits:
            return None
        squares, cross_terms, variance, _ = self.rounding
        # Rows that repeat on other GPUs or workers round alike. The sum then outgrows its standard deviation.
        return norms * divided(backend.xp.maximum(variance**0.5, abs(cross_terms) / 3), squares)


def _scale(matrix: Array, factors: Array) -> None:
    matrix *= factors
    matrix *= factors[:, None]


def _scale_to_diagonal(matrix: Array, diagonal: Array) -> None:
    _scale(matrix, divided(diagonal, matrix.diagonal()) ** 0.5)
