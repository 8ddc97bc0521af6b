"""Solve a chunk of members side by side: by float64 scatter matrices, then by SVD for those that fall short."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import Array, DType, is_long
from gpupca.backends.stacks import Stacks
from gpupca.batched import eigensolvers
from gpupca.batched.chunk import Chunk
from gpupca.batched.result import INDIVIDUAL_FIT, STACKED_EIGH, STACKED_SVD, Results
from gpupca.error_model.summation import float64_errors
from gpupca.fit.accuracy import is_accurate
from gpupca.model import conventions
from gpupca.options import WEIGHT_SLACK, Options
from gpupca.preprocess.moments import Moments

_SVD_ERROR = 2.0**-49  # over the Frobenius norm
_MAX_TOTAL = 1e250  # A sum of squares beyond it, or below its inverse, is left to an individual fit.


class Spectra(NamedTuple):
    """Leading singular pairs, of matrices scaled to a sum of squares of 1."""

    values: Array  # (members, k)
    errors: Array
    components: Array  # (members, k, d)
    tail: Array  # (members, 1), the sum of squares of the other values


class Statistics(NamedTuple):
    """What is known of each member before it is solved. All but `rms` are (members, 1)."""

    n_samples: Array
    total: Array  # sum of squares of the preprocessed matrix
    n_components: Array  # the most that its model may have
    max_rank: Array
    rms: Array  # (members, d)


class Checked(NamedTuple):
    components: Array
    component_std: Array
    is_nonnull: Array
    tail_variance: Array
    n_components: Array
    error: Array  # infinite for a member that is not accurate


def solve(chunk: Chunk, options: Options, width: int) -> Results:
    """Results with room for `width` components. Those marked INDIVIDUAL_FIT are still to be found."""
    stacks = chunk.stacks
    xp = stacks.xp
    dtype = chunk.preprocessing.storage_dtype
    n_rows, moments, matrices = chunk.scatter()
    k = min(width, matrices.shape[1])
    statistics, is_valid = _statistics(xp, n_rows, moments, options)
    _scale_to_unit_trace(xp, matrices, statistics.total, is_valid)

    spectra = None
    if options.solver != "full":
        with suppress(np.linalg.LinAlgError):
            spectra = _by_eigh(chunk, matrices, k, options.tolerance(dtype), options.seed)
    spectra = spectra or _unsolved(xp, len(chunk), k, chunk.raw.shape[2])
    checked = _check_accuracy(stacks, spectra, statistics, options, dtype)
    method = xp.where(checked.error < np.inf, STACKED_EIGH, STACKED_SVD)
    if len(failed := xp.flatnonzero((method == STACKED_SVD) & is_valid)):
        theirs = Statistics(*(stacks.join([array[failed]]) for array in statistics))
        spectra = _by_svd(chunk.only(failed), matrices[failed], theirs.total, k)
        for whole, part in zip(checked, _check_accuracy(stacks, spectra, theirs, options, dtype), strict=True):
            whole[failed] = part
    method = xp.where(is_valid & (checked.error < np.inf), method, INDIVIDUAL_FIT)
    return _results(stacks, checked, moments, method, width)


def _statistics(xp: Any, n_rows: Array, moments: Moments, options: Options) -> tuple[Statistics, Array]:
    """Also which members are valid. The others get an individual fit, if only to say what is wrong with them."""
    n = xp.floor(moments.n_samples * WEIGHT_SLACK)
    total = moments.sum_squares.sum(axis=1, keepdims=True)
    most = xp.minimum(n, moments.shift.shape[1])
    k = most if options.variance_ratio or options.n_components is None else 0 * most + options.n_components
    is_valid = (n >= 2) & (k <= most) & (total < _MAX_TOTAL) & ((total > 1 / _MAX_TOTAL) | (total == 0))
    if is_long(moments.preprocessing.storage_dtype):  # Float64 does not hold every one of them.
        is_valid &= (abs(moments.shift) + moments.squares**0.5).max(axis=1, keepdims=True) < 2**53
    n_varying = (moments.sum_squares > 0).sum(axis=1, keepdims=True)
    max_rank = xp.minimum(n_rows - options.center, n_varying) * is_valid
    return Statistics(moments.n_samples, total, k, max_rank, moments.rms), is_valid[:, 0]


def _scale_to_unit_trace(xp: Any, matrices: Array, total: Array, is_valid: Array) -> None:
    """Members with nothing to solve get a matrix that every solver finds easy."""
    matrices /= total[..., None]
    if len(idle := xp.flatnonzero(~is_valid | (total[:, 0] == 0))):
        matrices[idle] = xp.eye(matrices.shape[1]) / matrices.shape[1]


def _unsolved(xp: Any, n_members: int, k: int, d: int) -> Spectra:
    values = xp.ones((n_members, k))
    return Spectra(values, values * np.inf, xp.zeros((n_members, k, d)), xp.zeros((n_members, 1)))


def _by_eigh(chunk: Chunk, matrices: Array, k: int, tol: float, seed: int) -> Spectra:
    stacks = chunk.stacks
    eigenvalues, vectors, residuals = eigensolvers.leading(stacks, matrices, k, tol, seed)
    values = stacks.xp.maximum(eigenvalues, 0) ** 0.5
    components = vectors.mT
    if not chunk.is_tall:
        (components,) = chunk.map(lambda span, block: (stacks.matmul(vectors.mT[span], block),))
        components /= stacks.squares(components.mT)[..., None] ** 0.5 + 1e-300
    tail = stacks.xp.maximum(1 - eigenvalues.sum(axis=1, keepdims=True), 0) * (k < matrices.shape[1])
    return Spectra(values, float64_errors(stacks.xp, values, residuals), components, tail)


def _by_svd(chunk: Chunk, matrices: Array, total: Array, k: int) -> Spectra:
    stacks = chunk.stacks
    xp = stacks.xp
    if chunk.is_tall and matrices.shape[1] <= eigensolvers.JACOBI_ORDER:
        # Rotated to its rough components, a member has nearly orthogonal columns, whose products lose nothing small.
        rough = eigensolvers.jacobi(xp, matrices)[1]
        (products,) = chunk.map(lambda span, block: (stacks.syrk(stacks.matmul(rough.mT[span], block.mT).mT),))
        squares, rotation = eigensolvers.jacobi(xp, products / total[..., None])
        values = xp.maximum(squares, 0) ** 0.5
        vectors = stacks.matmul(rough, rotation)
    else:
        values, vectors = chunk.map(lambda _, block: stacks.svd(block))
        values = values / total**0.5
    is_sound = conventions.are_orthonormal(vectors) & (abs((values**2).sum(axis=1) - 1) < conventions.CHECKSUM)
    errors = xp.where(is_sound, _SVD_ERROR, np.inf)[:, None] + 0 * values[:, :k]
    return Spectra(values[:, :k], errors, vectors.mT[:, :k], (values[:, k:] ** 2).sum(axis=1)[:, None])


def _check_accuracy(stacks: Stacks, spectra: Spectra, known: Statistics, options: Options, dtype: DType) -> Checked:
    xp = stacks.xp
    _, k, d = spectra.components.shape
    tol = options.tolerance(dtype)
    ratios = spectra.values**2
    n_components = known.n_components
    if options.variance_ratio:
        n_components = conventions.n_components_for_ratio(ratios, 1.0, options.variance_ratio)[:, None]
        n_components = xp.minimum(n_components, xp.maximum(known.max_rank, 1))
    index = xp.zeros_like(ratios) + xp.arange(k)
    is_possible = index < known.max_rank
    is_wanted = is_possible & (index < n_components)
    total_variance = known.total / (known.n_samples - options.center)
    std = xp.where(is_wanted, spectra.values * total_variance**0.5, 0)
    errors = xp.where(is_wanted, spectra.errors * total_variance**0.5, 0)

    rms_along = stacks.squares(spectra.components.mT * known.rms[..., None]) ** 0.5
    level = conventions.null_level(xp, std, rms_along, dtype, known.n_samples, d)
    is_reported = conventions.is_reported(xp, std, level, total_variance, tol)
    error = tol * xp.where(is_reported, errors / conventions.allowed_error(std, tol), 0).max(axis=1)
    error = xp.where(is_accurate(std, errors, level, is_reported, tol).all(axis=1), error, np.inf)

    tail = (ratios * (is_possible & ~is_wanted)).sum(axis=1, keepdims=True) + spectra.tail * (known.max_rank > k)
    tail_variance = tail * total_variance * is_reported[:, :1]
    return Checked(spectra.components, xp.where(is_reported, std, 0), std > level, tail_variance, n_components, error)


def _results(stacks: Stacks, checked: Checked, moments: Moments, method: Array, width: int) -> Results:
    xp = stacks.xp
    is_done = (method != INDIVIDUAL_FIT)[:, None]
    n_components = xp.where(is_done, checked.n_components, 0).astype(np.int64)[:, 0]
    components, std, is_nonnull = (_padded(xp, array, width) for array in checked[:3])
    std = xp.where(is_done, std, 0)
    n_reported = (std > 0).sum(axis=1)
    if (is_constant := moments.sum_squares == 0).any():
        components *= ~is_constant[:, None]
    if (n_reported < width).any():
        _complete(stacks, components, n_reported, n_components)
    components *= conventions.signs(xp, components)

    steps = moments.fitted()
    divisors = None if steps.divisors is None else xp.broadcast_to(steps.divisors, steps.std.shape)
    arrays = components, std, is_nonnull & is_done, steps.mean, steps.std, divisors
    error = xp.where(is_done[:, 0], checked.error, 0)
    return Results(*arrays, checked.tail_variance[:, 0], moments.n_samples[:, 0], n_components, method, error)


def _padded(xp: Any, array: Array, width: int) -> Array:
    extra = width - array.shape[1]
    return xp.pad(array, [(0, 0), (0, extra), (0, 0)][: array.ndim]) if extra else array


def _complete(stacks: Stacks, components: Array, n_reported: Array, n_components: Array) -> None:
    """In place: null components from each member's `n_reported` up to its `n_components`, and zeros beyond."""
    xp = stacks.xp
    components[xp.arange(components.shape[1]) >= n_reported[:, None]] = 0
    for first in xp.unique(n_reported[n_reported < n_components]).tolist():
        members = xp.flatnonzero((n_reported == first) & (n_reported < n_components))
        stop = int(n_components[members].max())
        others = components[members, :first] if first else components[:1, :0]
        nulls = conventions.null_components(xp, others, stop - first, stacks.orthonormalise)
        components[members, first:stop] = nulls * (xp.arange(first, stop) < n_components[members, None])[..., None]
