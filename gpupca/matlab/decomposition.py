"""Every component of a table, by MATLAB's conventions for weights and gaps."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpupca._types import F64, Array, DType, result_dtype, storage_eps
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.errors import BadValue, PrecisionError
from gpupca.fit.run import fit
from gpupca.inputs.opening import bare
from gpupca.model import conventions
from gpupca.options import Options
from gpupca.preprocess.validation import first_bad_value
from gpupca.sources.base import ROWS, Source
from gpupca.sources.csr import dense
from gpupca.transform.after_fit import fit_transform
from gpupca.transform.job import overflow


class Decomposition(NamedTuple):
    axes: Array  # (r, d), orthonormal once the columns are divided
    latent: Array  # (r,)
    is_nonnull: Array  # (r,)
    score: Array  # (n, r)
    mu: Array  # (d,)
    spread: Array  # (d,), each column's standard deviation
    divisors: Array  # (d,)
    dof: int  # components past this many are dropped, or given as zero


def on_host(source: Source, allow_nan: bool = False) -> Array:
    """The whole matrix, checked. It may be the caller's own array."""
    matrix = dense(CPU.asarray(source.block(ROWS, slice(0, source.shape[0]))))
    if place := first_bad_value(CPU, matrix, allow_nan):
        raise BadValue(place[2], place[0], place[1])
    return matrix


def without_gaps(source: Source, options: Options, weights: Array | None) -> Decomposition:
    """The engine's weights count rows, while MATLAB's multiply the sums and leave the divisor at n - 1."""
    n = source.shape[0]
    mass = 1.0 if weights is None else float(weights.mean())
    model, score = fit_transform(bare(source), options, None if weights is None else weights / mass)
    score, stretch = CPU.to_host(score), 1.0  # from the engine's column variances to MATLAB's
    if weights is not None and options.scale is True:
        stretch = float((n - 1) / n / _unbiasing(weights / weights.sum()))
        score /= stretch**0.5
    latent, divisors = model.variances * (mass / stretch), model.divisors * stretch**0.5
    return Decomposition(
        model.components, latent, model.is_nonnull, score, model.centre, model.feature_std, divisors, n - model.center
    )


def with_gaps(source: Source, options: Options, weights: Array | None, pairwise: bool) -> Decomposition:
    """Each column is centred and scaled by all the values that it has, and only then are gaps dealt with."""
    table = on_host(source, allow_nan=True).astype(F64)
    present = ~np.isnan(table)
    weights = np.ones(len(table)) if weights is None else weights
    mean, spread = _present_moments(table, present, weights)
    divisors = np.ones(len(mean)) if isinstance(options.scale, bool) else options.scale
    if options.scale is True:
        divisors = np.where(spread > storage_eps(source.dtype) * abs(mean), spread, 1.0)
    mu = mean if options.center else np.zeros_like(mean)
    table -= mu
    table /= divisors
    solve = _pairwise if pairwise else _complete_rows
    axes, latent, dof = solve(table, present, weights, options)
    # The table's own rounding is that of the stored values, which centring has hidden from the solver.
    sizes = np.sqrt(axes**2 @ (np.hypot(mean, spread) / divisors) ** 2)
    is_nonnull = latent**0.5 > conventions.null_level(np, latent**0.5, sizes, source.dtype, len(table), len(mean))
    with np.errstate(over="ignore"):
        score = (table @ axes.T).astype(result_dtype(source.dtype), copy=False)
    if np.isinf(score).any():
        raise overflow(score.dtype)
    return Decomposition(axes, latent, is_nonnull, score, mu, spread, divisors, dof)


def _unbiasing(shares: Array) -> Array:
    """What a weighted variance is divided by. Each column of `shares` adds up to 1."""
    return 1 - (shares**2).sum(axis=0)


def _present_moments(table: Array, present: Array, weights: Array) -> tuple[Array, Array]:
    counts = present.sum(axis=0)
    if counts.min() < 2:
        raise ValueError(
            f"Column {counts.argmin()} has {counts.min()} value(s) that are not NaN, but a variance needs 2. Drop it."
        )
    shares = present * weights[:, None]
    shares /= shares.sum(axis=0)
    origin = table[present.argmax(axis=0), np.arange(len(counts))]  # so that a constant's mean is exact
    steps = np.where(present, table - origin, 0.0)
    offset = np.einsum("ij,ij->j", shares, steps)
    steps -= offset
    return origin + offset, np.sqrt(np.einsum("ij,ij,ij->j", shares, steps, steps) / _unbiasing(shares))


def _complete_rows(table: Array, present: Array, weights: Array, options: Options) -> tuple[Array, Array, int]:
    complete = present.all(axis=1)
    count = int(complete.sum())
    if count < 2:
        raise ValueError(
            f'Only {count} row(s) have no NaN, but a variance needs 2. Use Rows="pairwise", drop the emptiest '
            'columns, or fill the gaps with gpupca.PCA(missing="mean").'
        )
    rows, dof = table[complete], count - options.center
    rows *= np.sqrt(weights[complete])[:, None]
    model = fit(rows, replace(options, center=False, scale=False))
    return model.components, model.variances * (count / dof), dof


def _pairwise(table: Array, present: Array, weights: Array, options: Options) -> tuple[Array, Array, int]:
    marks = present.astype(F64)
    dof = marks.T @ marks - options.center
    if dof.min() < 1:
        first, second = np.argwhere(dof < 1)[0]
        raise ValueError(f"Columns {first} and {second} have too few rows in common for a covariance. Drop one.")
    rows = np.where(present, table, 0.0) * np.sqrt(weights)[:, None]
    mend = 'Pairs of columns that are measured on different rows can give that: use Rows="complete".'
    axes, latent = eigenpairs(rows.T @ rows / dof, F64, options, mend)
    return axes, latent, int(np.triu(dof, 1).max() or dof.max())


def eigenpairs(covariance: Array, stored: DType, options: Options, mend: str) -> tuple[Array, Array]:
    """Axes as rows, and their variances: 0 for those within the matrix's rounding."""
    order = len(covariance)
    backend = devices.choose(options.device, None, order**3 > CPU.speeds.eigh)
    with backend.active():
        values, vectors = backend.eigh(backend.asarray(covariance, F64), order)
        if not conventions.are_orthonormal(vectors):
            raise PrecisionError("the eigensolver returned vectors that are not orthonormal")
        values, axes = backend.to_host(values), backend.to_host(vectors).T
    if values[-1] < -options.tolerance(stored) * abs(values[0]):
        raise ValueError(
            f"The covariance matrix is not positive semidefinite: it has the eigenvalue {values[-1]:.6g}. {mend}"
        )
    noise = 4 * storage_eps(stored) * (abs(axes) @ np.sqrt(abs(covariance.diagonal()))) ** 2
    values = np.where(values > noise, values, 0.0)
    falling = np.argsort(-values, kind="stable")
    return axes[falling], values[falling]
