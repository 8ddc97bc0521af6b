"""Control limits for Hotelling's T² and the squared residual Q, if rows are Gaussian."""

import math
import warnings
from collections.abc import Iterable
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

import numpy as np

from gpupca._types import HostArray
from gpupca.errors import Hint, Message
from gpupca.model import conventions
from gpupca.model.model import Model
from gpupca.model.ppca import q_rounding

_MAX_UNEVENNESS = 0.25  # beyond which a first-order correction for weights fails
_GIVE_ROWS = Message(
    "Give normal rows that the fit has not seen (",
    Hint("limits_from", in_python="X= in control_limits, or limits_from= in a chart"),
    ")",
)
_BLOCKS = 64  # of simulated rows
_BLOCK_ROWS = 256
_STEP = 0.5  # of the trapezoidal rule, whose error falls as exp(-pi**2 / step)
_ANGLES = 2 * np.arctan(np.exp(np.arange(-24, 24, _STEP)))  # crowded where the circle crosses the real axis


class ControlLimits(NamedTuple):
    t2: float
    q: float


def control_limits(model: Model, level: float = 0.99, corrected: bool = True) -> ControlLimits:
    """The values that a fraction `level` of new rows stay within, if they are Gaussian and like the training rows."""
    check_level(level)
    return ControlLimits(t2_limit(model, level), q_limit(model, level, corrected))


def training_limits(model: Model, level: float) -> ControlLimits:
    """The same for the training rows themselves, whose variances are the sample's."""
    from scipy.special import betaincinv

    k = int(model.is_nonnull.sum())
    dof = model.n_samples - model.center
    # With as many components as rows, each row has the largest T² there is, and rounding must not take it over.
    fraction = betaincinv(k / 2, (dof - k) / 2, level) if 0 < k < dof else bool(k) * (1 + 10 * model.tol)
    return ControlLimits(float(dof**2 / model.n_samples * fraction), q_limit(model, level, corrected=False))


def empirical_limits(model: Model, statistics: Iterable[HostArray], level: float) -> ControlLimits:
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
    return ControlLimits(t2, max(q, q_rounding(model)))


def check_level(level: float) -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be a probability between 0 and 1, such as 0.99, not {level!r}.")


def t2_limit(model: Model, level: float) -> float:
    from scipy.special import fdtri

    k = int(model.is_nonnull.sum())
    if not k:
        return 0.0
    dof = model.n_samples - model.center
    if dof - k + 1 <= 0:
        raise ValueError(
            f"The weights add up to {model.n_samples:g} rows, too few for a limit on {k} components. Rescale them "
            "to add up to the number of rows, or keep fewer components."
        )
    inflation = 1 + model.center / model.n_samples  # The mean is an estimate too.
    return float(inflation * k * dof / (dof - k + 1) * fdtri(k, dof - k + 1, level))


def q_limit(model: Model, level: float, corrected: bool = True) -> float:
    if model.rank < model.n_components:
        model = model.keep(model.rank)
    norms = _new_row_norms(model) if corrected and model.rank < model.n_features else model.tail_norms
    return max(_quantile(norms, level), q_rounding(model))


def _new_row_norms(model: Model) -> HostArray:
    """`model.tail_norms` as it would be for rows that the fit has not seen."""
    if model.effective_rows is None or model.tail_variances is None:
        _check_plain_limit(model)
        return model.tail_norms
    variances = np.append(model.variances, model.tail_variances)
    variances = variances[variances > conventions.FLOOR**2 * variances[:1]]
    effective = model.effective_rows - model.center
    # Kish's number serves for tall data. Towards a square every row adds to the span, however light it is.
    dof = max(effective, min(model.n_rows - model.center, 1.5 * len(variances)), len(variances))
    k = min(model.n_components, math.ceil(dof) - 1)  # Without one of the rows there may be a component fewer.
    if not 0 <= k < len(variances):
        return model.tail_norms
    norms = np.array(left_out_norms(tuple(variances), k, dof))

    # To first order, the overfit goes as one over their effective number.
    unevenness = (dof / max(effective, 1e-9) - 1) * (1 - model.tail_norms[0] / norms[0])
    if unevenness > _MAX_UNEVENNESS:
        raise ValueError(
            Message("The weights are too uneven for a limit for Q with so many components. ", _GIVE_ROWS, ".")
        )
    norms /= 1 - unevenness
    if model.center:  # The mean is an estimate too, and the variances divide by the total weight less 1.
        norms *= (1 - 1 / model.n_samples) * (1 + 1 / effective) ** 2
    if model.is_standardised and effective > 2:  # So are the standard deviations.
        norms *= effective / (effective - 2)
    return norms


def _check_plain_limit(model: Model) -> None:
    n, d = model.effective_rows or model.n_samples, model.n_features
    if not conventions.is_undersampled(n, d):
        return
    need = f"With {n:,.0f} rows of {d:,} features, a limit for Q needs every eigenvalue"
    if model.effective_rows is None:
        warnings.warn(
            Message(
                f"{need}, and this model was saved in format 1, which lacks them. "
                "Its limit may flag far too many rows. ",
                _GIVE_ROWS,
                ", or fit it again.",
            ),
            stacklevel=6,  # the caller of the estimator's method, or of the chart
        )
    elif model.tail_norms[0] > q_rounding(model):
        raise ValueError(Message(f"{need}, and the fit found only the first {model.n_components:,}. ", _GIVE_ROWS, "."))


def _quantile(norms: HostArray, level: float) -> float:
    """Jackson and Mudholkar's limit; or, where their power is not positive, Pearson's three-moment chi-squared."""
    from scipy.special import chdtri, ndtri

    if not norms.all():
        return 0.0
    theta2, theta3 = (norms[1:] / norms[0]) ** [2, 3]  # power sums, in units that make the first equal 1
    power = 1 - 2 * theta3 / (3 * theta2**2)
    if power > 0:
        step = power * (ndtri(level) * (2 * theta2) ** 0.5 + theta2 * (power - 1))
        return float(norms[0] * math.exp(math.log1p(step) / power)) if step > -1 else 0.0
    dof = theta2**3 / theta3**2
    return float(norms[0] * (1 + theta3 / theta2 * (chdtri(dof, 1 - level) - dof)))


@lru_cache(maxsize=8)
def left_out_norms(spectrum: tuple[float, ...], k: int, dof: float) -> tuple[float, ...]:
    """What stands for the 1-, 2- and 3-norm of the variances beyond the first `k`, for a row that the fit has not seen.

    `spectrum` has all the variances above 0, descending, of a sample with `dof` degrees of freedom.

    Training rows lie nearer to a fit's span than new rows do. Leave-one-out cross-validation measures the difference,
    and for Gaussian rows it needs no rows: their left singular vectors are uniformly distributed, and independent of
    the singular values. So a training row, in the basis of the components, is the singular values times a random unit
    vector, and leaving it out is a rank-one downdate.
    """
    unit = spectrum[k]
    variances = np.array(spectrum) / unit
    random = np.random.default_rng(0)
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


def downdated_q(eigenvalues: HostArray, squares: HostArray, k: int) -> HostArray:
    """For each row z**2 of `squares`, z's squared distance from the k leading eigenvectors of D - z z'.

    D is diag(eigenvalues). The projection is Cauchy's integral of the resolvent, which Sherman and Morrison's formula
    gives from D's. By interlacing, the circle through eigenvalues[k] encloses all but the k largest eigenvalues.
    """
    points = eigenvalues[k] * np.exp(1j * _ANGLES)
    resolvents = (squares @ (1 / (eigenvalues[:, None] - points)).view(float)).view(complex)
    return -(resolvents / (1 - resolvents) * points).real @ np.sin(_ANGLES) * _STEP / np.pi


def _matching_norms(q: HostArray) -> HostArray:
    """The norms of the weights of the sum of chi-squared variables that has the same three cumulants as `q`."""
    relative = q / q.mean() - 1
    second = np.mean(relative**2) / 2
    third = np.mean(relative**3) / 8
    return q.mean() * np.array([1, second ** (1 / 2), max(third, second**2) ** (1 / 3)])
