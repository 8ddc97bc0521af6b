"""pca, princomp, pcacov and pcares."""

import math
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import F64, Array, DType, default_tol, result_dtype
from gpupca.backends.cpu import CPU
from gpupca.errors import BadValue
from gpupca.inputs.arrays import host_floats
from gpupca.inputs.opening import bare, open_source
from gpupca.matlab.decomposition import Decomposition, eigenpairs, on_host, with_gaps, without_gaps
from gpupca.model import conventions
from gpupca.model.output import require_square, typed, typed_matrix
from gpupca.options import Options
from gpupca.transform.after_fit import fit_transform
from gpupca.transform.run import inverse_transform


class Pca(NamedTuple):
    coeff: Array  # (d, k)
    score: Array  # (n, k)
    latent: Array  # every component's variance, whatever NumComponents is
    tsquared: Array  # (n,), over every component
    explained: Array  # in percent
    mu: Array  # (d,)


class Princomp(NamedTuple):
    coeff: Array
    score: Array
    latent: Array
    tsquared: Array


class Pcacov(NamedTuple):
    coeff: Array
    latent: Array
    explained: Array


class Pcares(NamedTuple):
    residuals: Array
    reconstructed: Array


def pca(
    X: Any,
    *,
    NumComponents: int | None = None,
    Centered: bool = True,
    Economy: bool = True,
    Weights: Any = None,
    VariableWeights: Any = None,
    Rows: str = "complete",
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
    options = Options(
        center=_flag("Centered", Centered), scale=_scale(VariableWeights, d), device=device, memory=memory
    )
    weights = None if Weights is None else _positive("Weights", Weights, n, "row")
    try:
        found = without_gaps(source, options, weights)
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
        found = with_gaps(source, options, weights, Rows == "pairwise")
    return _outputs(found, count, Economy, source.dtype)


def princomp(X: Any, econ: bool | str = False, *, device: str = "auto", memory: int | str | None = None) -> Princomp:
    """MATLAB's `princomp`. It gives d components however few the rows, unless `econ` is True or "econ"."""
    return Princomp(*pca(X, Economy=econ == "econ" or _flag("econ", econ), device=device, memory=memory)[:4])


def pcacov(C: Any, *, device: str = "auto") -> Pcacov:
    """The principal components of a covariance or correlation matrix, (d, d)."""
    source = open_source(C)
    if source.shape[0] != source.shape[1]:
        raise ValueError(f"C has shape {source.shape}, but a covariance matrix is square. For a table, use pca(X).")
    matrix, dtype, tol = on_host(source).astype(F64), result_dtype(source.dtype), default_tol(source.dtype)
    skew = abs(matrix - matrix.T)
    if skew.max() > tol * abs(matrix.diagonal()).max():
        i, j = np.unravel_index(skew.argmax(), skew.shape)
        raise ValueError(
            f"C is not symmetric: C[{i}, {j}] is {matrix[i, j]:.9g}, but C[{j}, {i}] is {matrix[j, i]:.9g}. "
            "Give both triangles of a covariance matrix; for a table, use pca(X)."
        )
    mend = "Check its entries, or give them to more digits."
    axes, latent = eigenpairs((matrix + matrix.T) / 2, source.dtype, Options(device=device), mend)
    coeff = (axes * conventions.signs(np, axes)).T
    return Pcacov(coeff.astype(dtype, copy=False), typed(latent, dtype, tol), typed(_percent(latent), dtype, tol))


def pcares(X: Any, ndim: int, *, device: str = "auto", memory: int | str | None = None) -> Pcares:
    """What `ndim` components leave of X, and what they give back: both (n, d)."""
    source = open_source(X)
    count = min(_count("ndim", ndim, source.shape[1]), max(source.shape[0] - 1, 1))
    options = Options(count, device=device, memory=memory)
    model, score = fit_transform(bare(source), options)
    reconstructed = inverse_transform(model, CPU.to_host(score), options)
    return Pcares(np.subtract(on_host(source), reconstructed, dtype=reconstructed.dtype), reconstructed)


def _outputs(found: Decomposition, count: int, economy: bool, stored: DType) -> Pca:
    d, dtype, tol = len(found.mu), result_dtype(stored), default_tol(stored)
    rank = min(found.dof, len(found.axes))
    gain = conventions.whitening_scale(np, found.latent**0.5, found.is_nonnull, 0.0)
    tsquared = np.einsum("ij,ij,j->i", found.score, found.score, gain**2, dtype=F64)
    latent = np.concatenate([found.latent[:rank], np.zeros(0 if economy else d - rank)])
    count = min(count, len(latent))
    axes, score = found.axes[: min(count, rank)], found.score[:, : min(count, rank)]
    if count > rank:
        axes = np.vstack([axes, conventions.null_axes(np, axes, count - rank)])
        score = np.hstack([score, np.repeat(0 * abs(score[:, :1]), count - rank, axis=1)])  # NaN stays NaN.
    coeff = axes * found.divisors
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
        typed(found.mu.copy(), dtype, tol, found.spread),
    )


def _percent(latent: Array) -> Array:
    return 100 * (latent / (latent.sum() or 1.0))


def _flag(name: str, value: Any) -> bool:
    if not (isinstance(value, (Integral, np.bool_)) and value in (0, 1)):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _count(name: str, value: Any, most: int) -> int:
    if not (isinstance(value, (Integral, float)) and value in range(1, most + 1)):
        raise ValueError(f"{name} must be a whole number from 1 to the {most} columns of X, not {value!r}.")
    return int(value)


def _scale(variable_weights: Any, d: int) -> bool | Array:
    if not isinstance(variable_weights, str):
        return variable_weights is not None and _positive("VariableWeights", variable_weights, d, "column") ** -0.5
    if variable_weights != "variance":
        raise ValueError(f'VariableWeights must be "variance" or one weight per column, not {variable_weights!r}.')
    return True


def _positive(name: str, values: Any, length: int, each: str) -> Array:
    """A vector, which from MATLAB may come as a row or a column."""
    weights = np.atleast_1d(np.squeeze(host_floats(values)))
    if weights.shape != (length,):
        raise ValueError(f"{name} has shape {np.shape(values)}, but X has {length} {each}s. Give one weight for each.")
    bad = np.flatnonzero(~((weights > 0) & (weights < np.inf)))
    if len(bad):
        raise ValueError(f"{name}[{bad[0]}] is {weights[bad[0]]}, but a weight must be positive and finite.")
    return weights
