"""MATLAB's PCA functions, with its outputs in its order, as named tuples of NumPy arrays."""

import math
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from gpupca._types import F64, DType, HostArray, default_tol, result_dtype, storage_eps
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.errors import BadValue, PrecisionError
from gpupca.fit.run import fit
from gpupca.inputs.arrays import host_floats
from gpupca.inputs.opening import bare, open_source
from gpupca.model import conventions
from gpupca.model.output import require_square, typed, typed_matrix
from gpupca.options import Options
from gpupca.preprocess.validation import first_bad_value
from gpupca.sources.base import ROWS, Source
from gpupca.sources.csr import dense
from gpupca.transform.after_fit import fit_transform
from gpupca.transform.job import overflow
from gpupca.transform.run import inverse_transform, transform

__all__ = ["newpca", "pca", "pcacov", "pcares", "princomp"]


class Pca(NamedTuple):
    coeff: HostArray  # (d, k)
    score: HostArray  # (n, k)
    latent: HostArray  # every component's variance, whatever NumComponents is
    tsquared: HostArray  # (n,), over every component
    explained: HostArray  # in percent
    mu: HostArray  # (d,)


class Princomp(NamedTuple):
    coeff: HostArray
    score: HostArray
    latent: HostArray
    tsquared: HostArray


class Pcacov(NamedTuple):
    coeff: HostArray
    latent: HostArray
    explained: HostArray


class Pcares(NamedTuple):
    residuals: HostArray
    reconstructed: HostArray


class Newpca(NamedTuple):
    Y: HostArray  # (d, n), E.T @ X once each sample's mean is removed
    V: HostArray  # (d, d), the whitening matrix, with a row of zeros for each null component
    E: HostArray  # (d, d), eigenvectors as columns
    D: HostArray  # (d, d), eigenvalues on the diagonal, descending


class Decomposition(NamedTuple):
    components: HostArray  # (r, d), orthonormal once the columns are divided
    latent: HostArray  # (r,)
    is_nonnull: HostArray  # (r,)
    score: HostArray  # (n, r)
    mu: HostArray  # (d,)
    std: HostArray  # (d,)
    divisors: HostArray  # (d,)
    dof: int  # components past this many are dropped, or given as zero


def pca(
    X: Any,
    *,
    NumComponents: int | None = None,
    Centered: bool = True,
    Economy: bool = True,
    Weights: Any = None,
    VariableWeights: Any = None,
    Rows: Literal["complete", "all", "pairwise"] = "complete",
    device: str = "auto",
    memory: int | str | None = None,
) -> Pca:
    """MATLAB's `pca` of X, (n, d). `score @ coeff.T + mu` gives X back."""
    source = open_source(X)
    n, d = source.shape
    count = d if NumComponents is None else _count("NumComponents", NumComponents, d)
    if Rows not in ("complete", "all", "pairwise"):
        raise ValueError(f'Rows must be "complete", "all" or "pairwise", not {Rows!r}.')
    if not _flag("Economy", Economy) and count >= n:
        require_square(d, 5, "Ask for the economical form: Economy=True, or econ=True in princomp.")
    center = _flag("Centered", Centered)
    options = Options(center=center, scale=_scale(VariableWeights, d), device=device, memory=memory)
    weights = None if Weights is None else _positive("Weights", Weights, n, "row")
    try:
        found = _without_missing(source, options, weights)
    except BadValue as bad:
        if not math.isnan(bad.value):
            raise
        if Rows == "all":
            raise ValueError(
                f'X has NaN at row {bad.row}, column {bad.column} (counting from 0), which Rows="all" does not allow. '
                'Use Rows="complete" or "pairwise".'
            ) from None
        if Rows == "pairwise":
            require_square(d, 6, 'Use Rows="complete".')
        found = _with_missing(source, options, weights, Rows == "pairwise")
    return _outputs(found, count, Economy, source.dtype)


def princomp(
    X: Any, econ: bool | Literal["econ"] = False, *, device: str = "auto", memory: int | str | None = None
) -> Princomp:
    """MATLAB's `princomp`. It gives d components however few the rows, unless `econ` is True or "econ"."""
    return Princomp(*pca(X, Economy=econ == "econ" or _flag("econ", econ), device=device, memory=memory)[:4])


def pcacov(C: Any, *, device: str = "auto") -> Pcacov:
    """The principal components of a covariance or correlation matrix, (d, d)."""
    source = open_source(C)
    if source.shape[0] != source.shape[1]:
        raise ValueError(f"C has shape {source.shape}, but a covariance matrix is square. For a table, use pca(X).")
    matrix = _on_host(source).astype(F64)
    dtype = result_dtype(source.dtype)
    tol = default_tol(source.dtype)
    skew = abs(matrix - matrix.T)
    if skew.max() > tol * abs(matrix.diagonal()).max():
        i, j = np.unravel_index(skew.argmax(), skew.shape)
        raise ValueError(
            f"C is not symmetric: C[{i}, {j}] is {matrix[i, j]:.9g}, but C[{j}, {i}] is {matrix[j, i]:.9g}. "
            "Give both triangles of a covariance matrix; for a table, use pca(X)."
        )
    hint = "Check its entries, or give them to more digits."
    components, latent = _eigenpairs((matrix + matrix.T) / 2, source.dtype, Options(device=device), hint)
    coeff = (components * conventions.signs(np, components)).T.astype(dtype, copy=False)
    return Pcacov(coeff, typed(latent, dtype, tol), typed(_percent(latent), dtype, tol))


def pcares(X: Any, ndim: int, *, device: str = "auto", memory: int | str | None = None) -> Pcares:
    """What `ndim` components leave of X, and what they give back: both (n, d)."""
    source = open_source(X)
    count = min(_count("ndim", ndim, source.shape[1]), max(source.shape[0] - 1, 1))
    options = Options(count, device=device, memory=memory)
    model, score = fit_transform(bare(source), options)
    reconstructed = inverse_transform(model, CPU.to_host(score), options)
    return Pcares(np.subtract(_on_host(source), reconstructed, dtype=reconstructed.dtype), reconstructed)


def newpca(X: Any, *, device: str = "auto", memory: int | str | None = None) -> Newpca:
    """Samples are the columns of X, (d, n). Each loses its own mean, and the features are not centred."""
    source = open_source(X)
    d, n = source.shape
    if min(d, n) < 2:
        raise ValueError(f"X has shape {d, n}, but each column is a sample: give 2 or more, of 2 values or more.")
    require_square(d, 6, "Samples are the columns of X: should it be X.T?")
    stored = _on_host(source)
    patches = np.empty_like(stored, result_dtype(source.dtype))
    means = stored.mean(axis=0, dtype=F64)
    np.subtract(stored, means, out=patches, casting="same_kind")
    if abs(means).max() > 100 * abs(patches[0]).mean():  # A large mean leaves its rounding behind.
        patches -= patches.mean(axis=0)
    # The last component is known to be null, so no arithmetic is spent on finding that out.
    options = Options(min(d - 1, n), center=False, device=device, memory=memory)
    model = fit(patches.T, options)
    rest = conventions.null_components(np, model.components, d - model.n_components)
    components = np.vstack([model.components, rest * conventions.signs(np, rest)])
    variances, whitening_scale = (np.pad(values, (0, len(rest))) for values in (model.variances, model.whitening_scale))
    scores = np.zeros((n, d), model.dtype)
    transform(model, patches.T, options, scores[:, : model.n_components])
    V = typed_matrix(whitening_scale[:, None] * components, model.dtype, model.tol)
    E = typed_matrix(components.T, model.dtype, model.tol)
    return Newpca(scores.T, V, E, np.diag(typed(variances, model.dtype, model.tol)))


def _outputs(found: Decomposition, count: int, economy: bool, stored: DType) -> Pca:
    dtype = result_dtype(stored)
    tol = default_tol(stored)
    rank = min(found.dof, len(found.components))
    whitening_scale = conventions.whitening_scale(found.latent**0.5, found.is_nonnull, 0.0)
    tsquared = np.einsum("ij,ij,j->i", found.score, found.score, whitening_scale**2, dtype=F64)
    latent = np.concatenate([found.latent[:rank], np.zeros(0 if economy else len(found.mu) - rank)])
    count = min(count, len(latent))
    components = found.components[: min(count, rank)]
    score = found.score[:, : min(count, rank)]
    if count > rank:
        components = np.vstack([components, conventions.null_components(np, components, count - rank)])
        score = np.hstack([score, np.repeat(0 * abs(score[:, :1]), count - rank, axis=1)])  # NaN stays NaN.
    coeff = components * found.divisors
    signs = conventions.signs(np, coeff)
    coeff *= signs
    score = np.ascontiguousarray(score)
    if signs.min() < 0:
        score *= signs.T
    return Pca(
        typed_matrix(coeff.T, dtype, tol),
        score,
        typed(latent, dtype, tol),
        tsquared.astype(dtype, copy=False),
        typed(_percent(latent), dtype, tol),
        typed(found.mu.copy(), dtype, tol, found.std),
    )


def _percent(latent: HostArray) -> HostArray:
    return 100 * (latent / (latent.sum() or 1.0))


def _flag(name: str, value: Any) -> bool:
    if not (isinstance(value, (Integral, np.bool_)) and value in (0, 1)):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _count(name: str, value: Any, most: int) -> int:
    if not (isinstance(value, (Integral, float)) and value in range(1, most + 1)):
        raise ValueError(f"{name} must be a whole number from 1 to the {most} columns of X, not {value!r}.")
    return int(value)


def _scale(variable_weights: Any, d: int) -> bool | HostArray:
    if not isinstance(variable_weights, str):
        return variable_weights is not None and _positive("VariableWeights", variable_weights, d, "column") ** -0.5
    if variable_weights != "variance":
        raise ValueError(f'VariableWeights must be "variance" or one weight per column, not {variable_weights!r}.')
    return True


def _positive(name: str, values: Any, length: int, each: str) -> HostArray:
    """A vector, which from MATLAB may come as a row or a column."""
    weights = np.atleast_1d(np.squeeze(host_floats(values)))
    if weights.shape != (length,):
        raise ValueError(f"{name} has shape {np.shape(values)}, but X has {length} {each}s. Give one weight for each.")
    bad = np.flatnonzero(~((weights > 0) & (weights < np.inf)))
    if len(bad):
        raise ValueError(f"{name}[{bad[0]}] is {weights[bad[0]]}, but a weight must be positive and finite.")
    return weights


def _on_host(source: Source, allow_nan: bool = False) -> HostArray:
    """The whole matrix, checked. It may be the caller's own array."""
    matrix = dense(CPU.asarray(source.block(ROWS, slice(0, source.shape[0]))))
    if place := first_bad_value(CPU, matrix, allow_nan):
        row, column, value = place
        raise BadValue(value, row, column)
    return matrix


def _without_missing(source: Source, options: Options, weights: HostArray | None) -> Decomposition:
    """gpupca's weights count rows, while MATLAB's multiply the sums and leave the divisor at n - 1."""
    n = source.shape[0]
    mean_weight = 1.0 if weights is None else float(weights.mean())
    model, score = fit_transform(bare(source), options, None if weights is None else weights / mean_weight)
    score = CPU.to_host(score)
    stretch = 1.0  # from gpupca's column variances to MATLAB's
    if weights is not None and options.scale is True:
        stretch = float((n - 1) / n / _unbiasing(weights / weights.sum()))
        score /= stretch**0.5
    latent = model.variances * (mean_weight / stretch)
    divisors = model.divisors * stretch**0.5
    columns = model.centre, model.feature_std, divisors
    return Decomposition(model.components, latent, model.is_nonnull, score, *columns, dof=n - model.center)


def _with_missing(source: Source, options: Options, weights: HostArray | None, pairwise: bool) -> Decomposition:
    """Each column is centred and scaled by all the values that it has, before missing values are dealt with."""
    table = _on_host(source, allow_nan=True).astype(F64)
    weights = np.ones(len(table)) if weights is None else weights
    mean, std = _present_moments(table, weights)
    divisors = np.ones(len(mean)) if isinstance(options.scale, bool) else options.scale
    if options.scale is True:
        divisors = np.where(std > storage_eps(source.dtype) * abs(mean), std, 1.0)
    mu = mean if options.center else np.zeros_like(mean)
    table -= mu
    table /= divisors
    solve = _pairwise if pairwise else _complete_rows
    components, latent, dof = solve(table, weights, options)
    # The table's own rounding is that of the stored values, which centring has hidden from the solver.
    rms = np.sqrt(components**2 @ (np.hypot(mean, std) / divisors) ** 2)
    is_nonnull = latent**0.5 > conventions.null_level(np, latent**0.5, rms, source.dtype, len(table), len(mean))
    with np.errstate(over="ignore"):
        score = (table @ components.T).astype(result_dtype(source.dtype), copy=False)
    if np.isinf(score).any():
        raise overflow(score.dtype)
    return Decomposition(components, latent, is_nonnull, score, mu, std, divisors, dof)


def _unbiasing(fractions: HostArray) -> HostArray:
    """What a weighted variance is divided by. Each column of `fractions` adds up to 1."""
    return 1 - (fractions**2).sum(axis=0)


def _present_moments(table: HostArray, weights: HostArray) -> tuple[HostArray, HostArray]:
    present = ~np.isnan(table)
    counts = present.sum(axis=0)
    if counts.min() < 2:
        raise ValueError(
            f"Column {counts.argmin()} has {counts.min()} value(s) that are not NaN, but a variance needs 2. Drop it."
        )
    fractions = present * weights[:, None]
    fractions /= fractions.sum(axis=0)
    origin = table[present.argmax(axis=0), np.arange(len(counts))]  # so that a constant's mean is exact
    shifted = np.where(present, table - origin, 0.0)
    offset = np.einsum("ij,ij->j", fractions, shifted)
    shifted -= offset
    return origin + offset, np.sqrt(np.einsum("ij,ij,ij->j", fractions, shifted, shifted) / _unbiasing(fractions))


def _complete_rows(table: HostArray, weights: HostArray, options: Options) -> tuple[HostArray, HostArray, int]:
    complete = ~np.isnan(table).any(axis=1)
    count = int(complete.sum())
    if count < 2:
        raise ValueError(
            f'Only {count} row(s) have no NaN, but a variance needs 2. Use Rows="pairwise", drop the emptiest '
            'columns, or impute with gpupca.PCA(missing="mean").'
        )
    dof = count - options.center
    rows = table[complete]
    rows *= np.sqrt(weights[complete])[:, None]
    model = fit(rows, replace(options, center=False, scale=False))
    return model.components, model.variances * (count / dof), dof


def _pairwise(table: HostArray, weights: HostArray, options: Options) -> tuple[HostArray, HostArray, int]:
    indicators = (~np.isnan(table)).astype(F64)
    dof = indicators.T @ indicators - options.center
    if dof.min() < 1:
        first, second = np.argwhere(dof < 1)[0]
        raise ValueError(f"Columns {first} and {second} have too few rows in common for a covariance. Drop one.")
    rows = np.where(indicators, table, 0.0) * np.sqrt(weights)[:, None]
    hint = 'Pairs of columns that are measured on different rows can give that: use Rows="complete".'
    components, latent = _eigenpairs(rows.T @ rows / dof, F64, options, hint)
    return components, latent, int(np.triu(dof, 1).max() or dof.max())


def _eigenpairs(covariance: HostArray, stored: DType, options: Options, hint: str) -> tuple[HostArray, HostArray]:
    """Components as rows, and their variances: 0 for those within the rounding of the matrix's entries.

    The solvers square the rows themselves. A given matrix may be indefinite, and its rounding is that of variances.
    """
    d = len(covariance)
    backend = devices.choose(options.device, None, d**3 > CPU.speeds.eigh)
    with backend.active():
        values, vectors = backend.eigh(backend.asarray(covariance, F64), d)
        if not conventions.are_orthonormal(vectors):
            raise PrecisionError("the eigensolver returned vectors that are not orthonormal")
        values = backend.to_host(values)
        components = backend.to_host(vectors).T
    if values[-1] < -options.tolerance(stored) * abs(values[0]):
        raise ValueError(
            f"The covariance matrix is not positive semidefinite: it has the eigenvalue {values[-1]:.6g}. {hint}"
        )
    noise = 4 * storage_eps(stored) * (abs(components) @ np.sqrt(abs(covariance.diagonal()))) ** 2
    values = np.where(values > noise, values, 0.0)
    descending = np.argsort(-values, kind="stable")
    return components[descending], values[descending]
