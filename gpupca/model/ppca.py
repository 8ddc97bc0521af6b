"""The model as a Gaussian (probabilistic PCA): its components' variances, and one variance for all other directions."""

import math

import numpy as np

from gpupca._types import HostArray
from gpupca.model import conventions
from gpupca.model.model import Model

_RESOLUTION = 1e-14  # The variance left out is a difference, known to this fraction of the total.


def least_variance(model: Model) -> float:
    """The variance in one direction that rounding could give on its own."""
    varies = model.feature_std > 0  # A constant is rounded alike in every row.
    sizes = np.hypot(model.feature_std, model.mean) / model.divisors
    size = np.linalg.norm(sizes[varies] if varies.any() else sizes) / model.n_features**0.5
    null = conventions.null_level(np, np.zeros(1), size, model.dtype, model.n_samples, model.n_features)[0]
    return float(max(null**2, _RESOLUTION * model.total_variance / model.n_features)) or 1.0


def q_rounding(model: Model) -> float:
    """The most Q that rounding could give: the solver's, and that of the stored values outside the model's span."""
    # A solver's errors are small beside the total, and beside the last component too, or it would have been refused.
    last_variance = model.variances[model.is_nonnull].min(initial=np.inf)
    solver_error = min(100 * _RESOLUTION * model.total_variance, 1e-3 * last_variance)
    components = model.components[: model.rank]
    outside = abs(1 - np.einsum("ij,ij->j", components, components, dtype=np.float64))
    sizes = np.hypot(model.mean, 3 * model.feature_std) / model.divisors * (model.feature_std > 0)
    stored = 2 * conventions.null_level(np, np.zeros(1), sizes, model.dtype, model.n_samples, model.n_features)
    return float(solver_error + outside @ stored**2)


def density(model: Model) -> tuple[HostArray, float, float]:
    """The standard deviation along and across the components, and the log-density at the centre, in the data's units.

    A direction with no variance gets the least that can be told from none. So a row that leaves the span of the
    training rows is very unlikely, yet its score is finite and can be compared with others.
    """
    noise = max(model.noise_variance, least_variance(model)) ** 0.5
    component_std = np.where(model.is_nonnull, model.component_std, noise)
    volume = np.log(component_std).sum() + (model.n_features - model.n_components) * math.log(noise)
    volume += np.log(model.divisors).sum()
    return component_std, noise, -float(volume) - model.n_features / 2 * math.log(2 * math.pi)


def covariance(model: Model) -> HostArray:
    """(d, d), in the data's units."""
    return _matrix(model, model.variances, model.noise_variance, model.divisors)


def precision(model: Model) -> HostArray:
    """The inverse of `covariance` over the directions that have any variance."""
    noise = model.noise_variance
    across = 1 / noise if noise > least_variance(model) else 0.0
    along = conventions.whitening_scale(model.component_std, model.is_nonnull, 0.0) ** 2
    return _matrix(model, along, across, 1 / model.divisors)


def _matrix(model: Model, along: HostArray, across: float, units: HostArray) -> HostArray:
    components = model.components * units
    matrix = (components.T * (along - across)) @ components
    matrix.flat[:: len(matrix) + 1] += across * units**2
    return matrix
