"""Solve a chunk by float64 products, and by SVD for the members that those leave in doubt."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import Array, DType, is_integer
from gpupca.backends.stacks import Stacks
from gpupca.batched import eigensolvers as eigen
from gpupca.batched import jacobi
from gpupca.batched.chunk import Chunk, Measures
from gpupca.batched.result import ALONE, PRODUCTS, SVD, Members
from gpupca.error_model.summation import float64_errors
from gpupca.model import conventions
from gpupca.options import Options
from gpupca.preprocess.moments import Moments

_SVD_ERROR = 2.0**-49  # as a share of the Frobenius norm


class Spectra(NamedTuple):
    """Leading singular pairs, of matrices scaled to a sum of squares of 1."""

    values: Array  # (members, count)
    errors: Array
    axes: Array  # (members, count, d)
    beyond: Array  # (members, 1), the sum of squares of the other values


class Facts(NamedTuple):
    """What is known of each member before it is solved. All but `magnitude` are (members, 1)."""

    count: Array
    total: Array  # sum of squares of the prepared matrix
    components: Array  # the most that its model may have
    rank: Array  # components beyond it must be null
    rms: Array  # (members, d)


class Answers(NamedTuple):
    axes: Array
    component_std: Array
    is_nonnull: Array
    discarded: Array
    components: Array
    error: Array  # infinite for a member that is in doubt


def solve(chunk: Chunk, options: Options, width: int) -> Members:
    """Results with room for `width` components. Those of members on the rung ALONE are still to be found."""
    stacks, xp, tol = chunk.stacks, chunk.stacks.xp, options.tolerance(chunk.preprocessing.storage_dtype)
    measures = chunk.measure()
    moments, count = measures.moments(chunk.preprocessing), min(width, measures.products.shape[1])
    facts, sound = _facts(xp, measures, moments, options)
    matrices = _unit_trace(xp, measures.products, facts.total, sound)

    spectra = _unsolved(xp, len(chunk), count, chunk.raw.shape[2])
    if options.solver != "full":
        with suppress(np.linalg.LinAlgError):  # Then all the members climb.
            spectra = _by_products(chunk, matrices, count, tol, options.seed)
    answers = _judge(stacks, spectra, facts, options, chunk.preprocessing.storage_dtype)
    precision = xp.where(answers.error < np.inf, PRODUCTS, SVD)
    if len(doubtful := xp.flatnonzero((precision == SVD) & sound)):
        theirs = Facts(*(stacks.join([fact[doubtful]]) for fact in facts))
        spectra = _by_svd(chunk.only(doubtful), matrices[doubtful], theirs.total, count)
        for whole, part in zip(
            answers, _judge(stacks, spectra, theirs, options, chunk.preprocessing.storage_dtype), strict=True
        ):
            whole[doubtful] = part
    precision = xp.where(sound & (answers.error < np.inf), precision, ALONE)
    return _members(stacks, answers, moments, precision, width)


def _facts(xp: Any, measures: Measures, moments: Moments, options: Options) -> tuple[Facts, Array]:
    """Also which members are sound. The engine takes the others, if only to say what is wrong with them."""
    d, dtype, sum_squares = measures.mean.shape[1], moments.preprocessing.storage_dtype, moments.sum_squares
    samples, total = xp.floor(measures.count * (1 + 1e-12)), sum_squares.sum(axis=1, keepdims=True)
    most = xp.minimum(samples, d)
    components = most if options.variance_ratio or options.n_components is None else 0 * most + options.n_components
    sound = (samples >= 2) & (components <= most) & (total < 1e250) & ((total > 1e-250) | (total == 0))
    if is_integer(dtype) and dtype.itemsize == 8:  # Float64 does not hold every one of them.
        sound &= (abs(measures.mean) + measures.squares**0.5).max(axis=1, keepdims=True) < 2**53
    rank = xp.minimum(measures.rows - options.center, (sum_squares > 0).sum(axis=1, keepdims=True)) * sound
    return Facts(measures.count, total, components, rank, moments.rms), sound[:, 0]


def _unit_trace(xp: Any, products: Array, total: Array, sound: Array) -> Array:
    """In place. Members with nothing to solve get a matrix that every solver finds easy."""
    products /= total[..., None]
    if len(idle := xp.flatnonzero(~sound | (total[:, 0] == 0))):
        products[idle] = xp.eye(products.shape[1]) / products.shape[1]
    return products


def _unsolved(xp: Any, members: int, count: int, d: int) -> Spectra:
    values = xp.ones((members, count))
    return Spectra(values, values * np.inf, xp.zeros((members, count, d)), xp.zeros((members, 1)))


def _by_products(chunk: Chunk, matrices: Array, count: int, tol: float, seed: int) -> Spectra:
    stacks, xp = chunk.stacks, chunk.stacks.xp
    eigenvalues, vectors, residuals = eigen.leading(stacks, matrices, count, tol, seed)
    values, axes = xp.maximum(eigenvalues, 0) ** 0.5, vectors.mT
    if not chunk.tall:
        (axes,) = chunk.each(lambda span, block: (stacks.matmul(vectors.mT[span], block),))
        axes /= stacks.squares(axes.mT)[..., None] ** 0.5 + 1e-300
    beyond = xp.maximum(1 - eigenvalues.sum(axis=1, keepdims=True), 0) * (count < matrices.shape[1])
    return Spectra(values, float64_errors(xp, values, residuals), axes, beyond)


def _by_svd(chunk: Chunk, matrices: Array, total: Array, count: int) -> Spectra:
    stacks, xp = chunk.stacks, chunk.stacks.xp
    if chunk.tall and matrices.shape[1] <= jacobi.LARGEST_ORDER:
        # Turned onto its rough axes, a member has nearly orthogonal columns, whose products lose nothing small.
        rough = jacobi.eigh(xp, matrices)[1]
        (products,) = chunk.each(lambda span, block: (stacks.syrk(stacks.matmul(rough.mT[span], block.mT).mT),))
        squares, turn = jacobi.eigh(xp, products / total[..., None])
        values, vectors = xp.maximum(squares, 0) ** 0.5, stacks.matmul(rough, turn)
    else:
        values, vectors = chunk.each(lambda _, block: stacks.svd(block))
        values = values / total**0.5
    trusted = eigen.are_orthonormal(xp, vectors) & (abs((values**2).sum(axis=1) - 1) < 1e-9)
    errors = xp.where(trusted, _SVD_ERROR, np.inf)[:, None] + 0 * values[:, :count]
    return Spectra(values[:, :count], errors, vectors.mT[:, :count], (values[:, count:] ** 2).sum(axis=1)[:, None])


def _judge(stacks: Stacks, spectra: Spectra, facts: Facts, options: Options, dtype: DType) -> Answers:
    """A member passes if each of its components is within the promise, or surely null."""
    xp, (_, count, d), tol = stacks.xp, spectra.axes.shape, options.tolerance(dtype)
    components, shares = facts.components, spectra.values**2
    if options.variance_ratio:
        components = xp.minimum(
            conventions.n_components_for_ratio(shares, 1.0, options.variance_ratio)[:, None], xp.maximum(facts.rank, 1)
        )
    index = xp.zeros_like(shares) + xp.arange(count)
    possible = index < facts.rank
    solved = possible & (index < components)
    unit = (facts.total / (facts.count - options.center)) ** 0.5
    component_std, errors = xp.where(solved, spectra.values * unit, 0), xp.where(solved, spectra.errors * unit, 0)

    magnitudes = stacks.squares(spectra.axes.mT * facts.rms[..., None]) ** 0.5
    level = conventions.null_level(xp, component_std, magnitudes, dtype, facts.count, d)
    allowed = conventions.allowed_error(component_std, tol)
    is_nonnull = component_std > level
    shown = conventions.is_reported(xp, component_std, level, unit**2, tol)
    passes = (errors <= allowed) | ((component_std + errors <= level) & ~shown)
    error = tol * xp.where(shown, errors / allowed, 0).max(axis=1)

    left = (shares * (possible & ~solved)).sum(axis=1, keepdims=True) + spectra.beyond * (facts.rank > count)
    discarded, component_std = left * unit**2 * shown[:, :1], xp.where(shown, component_std, 0)
    return Answers(
        spectra.axes, component_std, is_nonnull, discarded, components, xp.where(passes.all(axis=1), error, np.inf)
    )


def _members(stacks: Stacks, answers: Answers, moments: Moments, precision: Array, width: int) -> Members:
    xp, done = stacks.xp, (precision != ALONE)[:, None]
    count: Array = moments.n_samples
    components = xp.where(done, answers.components, 0).astype(np.int64)[:, 0]
    axes, component_std, is_nonnull = (_widened(xp, array, width) for array in answers[:3])
    component_std, is_nonnull = xp.where(done, component_std, 0), is_nonnull & done
    kept = (component_std > 0).sum(axis=1)
    if (dead := moments.sum_squares == 0).any():
        axes *= ~dead[:, None]
    if (kept < width).any():
        _complete(stacks, axes, kept, components)
    axes *= conventions.signs(xp, axes)
    spread = moments.std
    scale = (
        xp.where(moments.factor != 0, spread, 1.0)
        if moments.preprocessing.scale is True
        else moments.preprocessing.scale
    )
    scale = None if scale is False else xp.broadcast_to(scale, spread.shape)
    numbers = answers.discarded[:, 0], count[:, 0], components, precision, xp.where(done[:, 0], answers.error, 0)
    return Members(axes, component_std, is_nonnull, moments.mean, spread, scale, *numbers)


def _widened(xp: Any, array: Array, width: int) -> Array:
    extra = width - array.shape[1]
    return xp.pad(array, [(0, 0), (0, extra), (0, 0)][: array.ndim]) if extra else array


def _complete(stacks: Stacks, axes: Array, kept: Array, components: Array) -> None:
    """In place: null axes from each member's `kept` up to its `components`, and zeros beyond."""
    xp, width = stacks.xp, axes.shape[1]
    axes[xp.arange(width) >= kept[:, None]] = 0
    for first in xp.unique(kept[kept < components]).tolist():
        members = xp.flatnonzero((kept == first) & (kept < components))
        stop = int(components[members].max())
        others = axes[members, :first] if first else axes[:1, :0]
        nulls = conventions.null_axes(xp, others, stop - first, stacks.orthonormalise)
        axes[members, first:stop] = nulls * (xp.arange(first, stop) < components[members, None])[..., None]
