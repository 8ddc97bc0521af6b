"""What Q would be for a new row, from the training rows' spectrum alone.

A fit leans towards its own rows, so they lie nearer to its span than new rows do. Leave-one-out cross-validation
measures the difference, and for Gaussian rows it needs no rows: whatever their covariance, their left singular
vectors are uniformly distributed, and independent of the singular values. So a training row, in the basis of the
components, is the singular values times a random unit vector, and leaving it out is a rank-one downdate.
"""

from functools import lru_cache

import numpy as np

from gpupca._types import Array

_BLOCKS, _BLOCK_ROWS = 64, 256
_STEP = 0.5  # of the trapezoidal rule, whose error falls as exp(-pi**2 / step)
_ANGLES = 2 * np.arctan(np.exp(np.arange(-24, 24, _STEP)))  # crowded where the circle crosses the real axis


@lru_cache(maxsize=8)
def left_out_norms(spectrum: tuple[float, ...], k: int, dof: float) -> tuple[float, ...]:
    """What stands for the 1-, 2- and 3-norm of the variances beyond the first `k`, for a row that the fit has not seen.

    `spectrum` has all the variances above 0, falling, of a sample with `freedom` degrees of freedom.
    """
    unit = spectrum[k]
    variances, random = np.array(spectrum) / unit, np.random.default_rng(0)
    plain, left_out = np.empty((2, _BLOCKS, _BLOCK_ROWS))
    for block in range(_BLOCKS):
        squares = random.standard_normal((_BLOCK_ROWS, len(variances))) ** 2
        lengths = squares.sum(axis=1) + 2 * random.standard_gamma((dof - len(variances)) / 2, _BLOCK_ROWS)
        plain[block] = squares[:, k:] @ variances[k:]
        left_out[block] = dof * downdated_q(variances, squares / lengths[:, None] * variances, k)
    norms = _matching_norms(left_out)
    if dof > 2 * len(variances):  # The two then share most of their sampling error, and the plain one's is known.
        norms *= np.array([np.linalg.norm(variances[k:], power) for power in (1, 2, 3)]) / _matching_norms(plain)
    return tuple(unit * norms)


def downdated_q(eigenvalues: Array, squares: Array, k: int) -> Array:
    """For each row z**2 of `squares`, z's squared distance from the k leading eigenvectors of D - z z'.

    D is diag(eigenvalues). The projection is Cauchy's integral of the resolvent, which Sherman and Morrison's formula
    gives from D's. By interlacing, the circle through eigenvalues[k] encloses all but the k largest eigenvalues.
    """
    points = eigenvalues[k] * np.exp(1j * _ANGLES)
    resolvents = (squares @ (1 / (eigenvalues[:, None] - points)).view(float)).view(complex)
    return -(resolvents / (1 - resolvents) * points).real @ np.sin(_ANGLES) * _STEP / np.pi


def _matching_norms(q: Array) -> Array:
    """Those of the weights of the sum of chi-squared variables that has the same three cumulants as `q`."""
    component_std = q / q.mean() - 1
    second, third = np.mean(component_std**2) / 2, np.mean(component_std**3) / 8
    return q.mean() * np.array([1, second ** (1 / 2), max(third, second**2) ** (1 / 3)])
