"""Sum the blocks' cross-products, then solve the symmetric eigenproblem.

On blocks of rows the sum is the covariance matrix, and on blocks of columns it is the Gram matrix.
"""

from collections.abc import Iterator
from dataclasses import replace

from gpupca.backends.base import FLOAT64, Array, Backend, Rung
from gpupca.solvers import eigen, weak
from gpupca.solvers.audit import Audit, audit_for
from gpupca.solvers.rounding import Noise
from gpupca.solvers.spectrum import Spectrum, Wanted
from gpupca.views.base import View
from gpupca.views.reader import add_each


def solve(view: View, rung: Rung, wanted: Wanted) -> Spectrum:
    if rung != FLOAT64 or wanted.share is not None or wanted.count + 1 < view.order:
        return eigen.leading(view.backend, *scatter(view, rung), wanted)
    every = eigen.leading(view.backend, *scatter(view, rung), replace(wanted, count=view.order))
    return weak.refined(view, every, wanted.tol, wanted.count).first(wanted.count)


def scatter(view: View, rung: Rung, seed: int = 0) -> tuple[Array, Noise]:
    """A.T @ A, and the size of its rounding errors. Chunks whose products are to be added need different seeds."""
    order, length = view.order, view.length

    def cross_products(backend: Backend, blocks: Iterator[Array]) -> tuple[Array, Audit]:
        total, audit = backend.xp.zeros((order, order)), audit_for(rung, length, seed)
        for block in blocks:
            total += audit.multiply(backend, block)
            del block  # The next one then reuses its memory, which is still in cache.
        return total, audit

    products, audit = view.fold(rung.dtype, cross_products, add_each)
    audit.correct(products)
    matrix, norms = view.finish_scatter(products, rung.dtype)
    return matrix, audit.noise(view.backend, norms, view.excess)
