"""Control limits for Hotelling's T² and the squared residual Q of a new row, if rows are Gaussian."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

import numpy as np

from gpupca.backends.base import Array
from gpupca.model.gaussian import least_variance
from gpupca.model.result import Model


class ControlLimits(NamedTuple):
    t2: float
    q: float


def control_limits(model: Model, level: float = 0.99, corrected: bool = True) -> ControlLimits:
    """The values that a share `level` of new rows stay within, if they are Gaussian and like the training rows."""
    check_level(level)
    return ControlLimits(_t2_limit(model, level), max(_q_limit(model.discarded, level), _q_rounding(model)))


def empirical_limits(model: Model, statistics: Iterable[Array], level: float) -> ControlLimits:
    """The quantiles of normal rows' T² and Q, which come in blocks of two columns. Rows of NaN do not count."""
    check_level(level)
    rows = np.concatenate([np.empty((0, 2)), *statistics])
    rows = rows[~np.isnan(rows).any(axis=1)]
    if len(rows) < (needed := round(1 / (1 - level))):
        raise ValueError(
            f"Limits at level {level:g} need at least {needed:,} complete normal rows, and there are {len(rows):,}. "
            "Give more rows, or a lower level."
        )
    t2, q = np.quantile(rows, float(level), axis=0).tolist()
    return ControlLimits(t2, max(q, _q_rounding(model)))


def check_level(level: float) -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be a probability between 0 and 1, such as 0.99, not {level!r}.")


def _q_rounding(model: Model) -> float:
    """Where nothing was left out, Q is rounding, which must not raise an alarm."""
    return 100 * model.n_features * least_variance(model)


def _t2_limit(model: Model, level: float) -> float:
    from scipy.special import fdtri

    k, n = int(model.live.sum()), model.count
    if not k:
        return 0.0
    freedom = n - model.center
    if freedom - k + 1 <= 0:
        raise ValueError(
            f"The weights add up to {n:g} rows, too few for a limit on {k} components. Rescale them to add up to the "
            "number of rows, or keep fewer components."
        )
    inflation = 1 + model.center / n  # The mean is an estimate too.
    return float(inflation * k * freedom / (freedom - k + 1) * fdtri(k, freedom - k + 1, level))


def _q_limit(norms: Array, level: float) -> float:
    """Jackson and Mudholkar's limit; or, where their power is not positive, Pearson's three-moment chi-squared."""
    from scipy.special import chdtri, ndtri

    if not norms.all():
        return 0.0
    t2, t3 = (norms[1] / norms[0]) ** 2, (norms[2] / norms[0]) ** 3  # in units that make t1 equal 1
    power = 1 - 2 * t3 / (3 * t2**2)
    if power > 0:
        step = power * (ndtri(level) * (2 * t2) ** 0.5 + t2 * (power - 1))
        return float(norms[0] * math.exp(math.log1p(step) / power)) if step > -1 else 0.0
    freedom = t2**3 / t3**2
    return float(norms[0] * (1 + t3 / t2 * (chdtri(freedom, 1 - level) - freedom)))
