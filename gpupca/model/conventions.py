"""The one rule each for k, signs, nulls and whitening. All take leading batch axes, on NumPy or CuPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpupca._types import Array, DType, storage_eps

FLOOR = 1e-12  # A standard deviation below this fraction of the largest is null.
_TIE = 1e-5  # Entries this close to the largest count as largest.
CHECKSUM = 1e-9  # the error that shows a factorisation to have failed
_NULL_SEED = 1901
_ROWS_PER_FEATURE = 20  # from which a sample's variances can stand for the true ones
_CHEAP_ORDER = 512  # up to which all the eigenvalues cost little more than a few


def allowed_error(component_std: Array, tol: float) -> Array:
    """The accuracy promise."""
    return tol * component_std + FLOOR * component_std[..., :1]


def n_components_for_ratio(variances: Array, total: Array, ratio: float) -> Array:
    """The fewest components that hold at least this ratio of `total`; one more than are given if they fall short."""
    return 1 + (variances.cumsum(axis=-1) < (ratio - 1e-14) * total).sum(axis=-1)


def is_undersampled(n: float, d: int) -> bool:
    """Whether the variances that a fit leaves out are too far from those of new rows to give a limit for Q."""
    return n < _ROWS_PER_FEATURE * d


def needs_spectrum(n: float, d: int) -> bool:
    """Whether a fit should find every eigenvalue: the limit for Q needs them, and they are cheap."""
    return is_undersampled(n, d) and min(n, d) <= _CHEAP_ORDER


def signs(xp: Any, components: Array) -> Array:
    """What to multiply each component (row) by, so that the first of its largest entries is positive."""
    high = components.max(axis=-1, keepdims=True)
    low = -components.min(axis=-1, keepdims=True)
    least = (1 - _TIE) * xp.maximum(high, low)  # of the entries that count as largest
    flips = high < least
    if (tied := ((low >= least) & (high >= least) & (low > 0))[..., 0]).any():
        rows = components[tied]
        first = (abs(rows) >= least[tied]).argmax(axis=-1)
        flips[tied] = xp.take_along_axis(rows, first[:, None], axis=-1) < 0
    return 1 - 2 * flips.astype(components.dtype)


def null_level(xp: Any, component_std: Array, rms: Array, dtype: DType, n: Array, d: int) -> Array:
    """The standard deviation at or below which a component is null, given the `rms` of its stored values."""
    return xp.maximum(storage_eps(dtype) * (1 + (d / n) ** 0.5) * rms, FLOOR * component_std[..., :1])


def is_reported(xp: Any, component_std: Array, level: Array, total: Array, tol: float) -> Array:
    """Which components keep the variance and direction that were found. The others, at the end, get 0 and fixed ones.

    A null one is kept before a non-null one, or if it counts in the total, as the rounding of float32 times can.
    """

    def from_here_on(values: Array) -> Array:
        return xp.flip(xp.flip(values, -1).cumsum(axis=-1), -1)

    stored = component_std > 1e-6 * level  # Below that it is not the data's rounding but our own.
    return from_here_on((component_std > level) | (stored & (from_here_on(component_std**2) > tol / 10 * total))) > 0


def null_random() -> np.random.Generator:
    """Its normal numbers, row by row, are the fixed matrix that null components are made from."""
    return np.random.default_rng(_NULL_SEED)


def null_components(
    xp: Any, others: Array, count: int, orthonormalise: Callable[[Array], Array] | None = None
) -> Array:
    """`count` orthonormal rows at right angles to the rows of `others`, the same whatever found those.

    `orthonormalise` stands in for the Q of `xp.linalg.qr`.
    """
    seeded = xp.asarray(null_random().standard_normal((count, others.shape[-1])))
    for _ in range(2):
        seeded = seeded - (seeded @ others.swapaxes(-1, -2)) @ others
    columns = seeded.swapaxes(-1, -2)
    return (orthonormalise(columns) if orthonormalise else xp.linalg.qr(columns)[0]).swapaxes(-1, -2)


def whitening_scale(component_std: Array, is_nonnull: Array, epsilon: float) -> Array:
    """What each score is multiplied by: 0 for a null component."""
    return is_nonnull / (((component_std**2 + epsilon) ** 0.5 if epsilon else component_std) + ~is_nonnull)


def float32_suffices(terms: Array, component_std: Array, tol: float) -> Array:
    """Whether float32 can add up terms of this size to a score of this standard deviation, well within `tol`."""
    return 2.0**-20 * terms <= tol * component_std


def float32_holds(values: Array, tol: float, reference: Array | None = None) -> bool:
    """Whether float32 loses less than `tol` of each value, or of its `reference`."""
    narrow = values.astype(np.float32)
    if reference is None:
        held = abs(narrow - values) <= 2.0**-23 * abs(values)
    else:
        held = (2.0**-24 * abs(values) <= tol * reference) | (narrow == values)
    return bool(float32_suffices(1, 1, tol) and held.all())


def power_norms(values: Array, weights: Array = 1.0) -> Array:
    """The weighted 1-, 2- and 3-norm. Unlike the power sums, they cannot overflow."""
    top = values.max(initial=0.0)
    if not top > 0:
        return np.zeros(3)
    powers = np.arange(1, 4)
    return top * (weights * (values / top) ** powers[:, None]).sum(axis=1) ** (1 / powers)


def are_orthonormal(vectors: Array) -> Array:
    """Of columns, by a checksum. A GPU's solver can fail without an error, leaving zeros or NaN."""
    if not vectors.size:
        return True
    checksums = (vectors.sum(axis=-1, keepdims=True) * vectors).sum(axis=-2)
    return abs(checksums - 1).max(axis=-1) < CHECKSUM
