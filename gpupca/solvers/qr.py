"""Reduce the blocks to one triangle by QR, then take its SVD. Nothing is squared, so nothing small is lost."""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from gpupca import backends
from gpupca.backends.base import Array, Backend
from gpupca.errors import PrecisionError
from gpupca.solvers.eigen import check_orthonormal
from gpupca.solvers.spectrum import Spectrum, Wanted
from gpupca.sources import foreign
from gpupca.sources.dtypes import F64
from gpupca.views.base import View

_BACKWARD_ERROR = 2.0**-50  # of QR and SVD together, as a share of the Frobenius norm


def solve(view: View, wanted: Wanted) -> Spectrum:
    return singular_pairs(view.backend, root(view), wanted)


def root(view: View) -> Array:
    """A small matrix R with R.T @ R == A.T @ A."""
    return view.finish_root(view.fold(F64, triangulate, merge, for_qr=True))


def join(backend: Backend, upper: Array, lower: Array) -> Array:
    """The triangle of two matrices, one above the other."""
    return backend.triangle(backend.xp.concatenate([upper, lower]))


def merge(upper: Array, lower: Array) -> Array:
    """Wherever the two are, which on a cluster is not where the solver runs."""
    return join(backends.holding(foreign.card(upper)), upper, lower)


def triangulate(backend: Backend, blocks: Iterator[Array]) -> Array:
    return reduce(partial(join, backend), blocks, backend.triangle(next(blocks)))


def singular_pairs(backend: Backend, root: Array, wanted: Wanted) -> Spectrum:
    total = float((root * root).sum())
    values, vectors = backend.svd(root)
    values = backend.to_host(values)
    variances = values**2
    if not abs(variances.sum() - total) <= 1e-9 * total:
        raise PrecisionError("the SVD returned values that do not add up to the total variance")
    check_orthonormal(backend, vectors)
    errors = np.full(len(values), _BACKWARD_ERROR * total**0.5)
    return Spectrum(values, vectors, errors, np.zeros(3)).first(wanted.among(variances, total))
