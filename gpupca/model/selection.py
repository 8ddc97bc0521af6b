"""Choose fewer components of a model that is already fitted."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from gpupca._types import HostArray
from gpupca.model import conventions
from gpupca.model.model import Model

_TIE = 1e-6  # Variances that differ by less than this fraction count as equal.


def reduced(model: Model, wanted: Any) -> Model:
    """The model with a count of components, a fraction of the variance, or as many as "mle" finds."""
    k = model.n_components
    if wanted == "mle":
        if k < model.n_features:
            raise ValueError(
                f'"mle" needs all {model.n_features} components, but the model has {k}. '
                'Fit again with n_components="mle".'
            )
        return model.keep(most_likely_count(model))
    if isinstance(wanted, Integral):
        count = int(wanted)
    else:
        count = int(conventions.n_components_for_ratio(model.variances, model.total_variance, wanted))
    if count > k:
        raise ValueError(
            f"The model has {k} components, which hold {model.ratios.sum():.6g} of the variance, so it cannot "
            f"give n_components={wanted}. Fit again with more."
        )
    return model.keep(count)


def most_likely_count(model: Model) -> int:
    """Minka's rule ("Automatic choice of dimensionality for PCA", 2000), from a model with all its components."""
    rank = int(model.is_nonnull.sum())
    if rank < model.n_features or rank == 1:  # With no noise left, the likelihood has no bound.
        return max(rank, 1)
    return 1 + int(log_evidence(model.ratios, model.n_samples).argmax())


def log_evidence(variances: HostArray, n: float) -> HostArray:
    """Laplace's approximation to the log-probability of the data, for each count from 1 to d - 1."""
    d = len(variances)
    tails = np.cumsum(variances[::-1])[::-1]
    evidence = np.empty(d - 1)
    prior = signal = curvature = 0.0
    for k in range(1, d):
        last = variances[k - 1]
        noise = tails[k] / (d - k)
        n_left = d - k
        prior += math.lgamma((n_left + 1) / 2) - math.log(math.pi) * (n_left + 1) / 2 - math.log(2)
        signal += math.log(last)
        # Of the Hessian's terms, only those that pair a component with the noise change with k.
        curvature += _log_differences(last, variances[k:], n) + _log_differences(1 / last, 1 / variances[: k - 1], n)
        angles = d * k - k * (k + 1) / 2
        hessian = curvature + n_left * _log_differences(1 / noise, 1 / variances[:k], n)
        fit = -n / 2 * (signal + n_left * math.log(noise))
        evidence[k - 1] = prior + fit + (angles + k) / 2 * math.log(2 * math.pi / n) - hessian / 2
    return evidence


def _log_differences(larger: float, smaller: HostArray, n: float) -> float:
    """A tie would make the evidence infinite, so it gets the difference that sampling would usually make."""
    differences = larger - smaller
    return float(np.log(np.where(differences > _TIE * larger, differences, larger / n**0.5)).sum())
