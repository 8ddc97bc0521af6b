"""Sum the blocks' cross-products, then solve the symmetric eigenproblem.

On blocks of rows the sum is the covariance matrix, and on blocks of columns it is the Gram matrix.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gpupca.backends.base import FLOAT64, Array, Backend, Rung
from gpupca.solvers import eigen, weak
from gpupca.solvers.rounding import Audit, Noise
from gpupca.solvers.spectrum import Spectrum, Wanted
from gpupca.views.base import View
from gpupca.views.reader import add_each


def solve(view: View, rung: Rung, wanted: Wanted) -> Spectrum:
    if rung != FLOAT64 or wanted.share is not None or wanted.count + 1 < view.order:
        return eigen.leading(view.backend, *scatter(view, rung), wanted)
    every = eigen.leading(view.backend, *scatter(view, rung), replace(wanted, count=view.order))
    return weak.refined(view, every, wanted.tol, wanted.count).first(wanted.count)


def scatter(view: View, rung: Rung) -> tuple[Array, Noise]:
    """A.T @ A, and the size of its rounding errors."""
    products, audit = view.fold(rung.dtype, partial(_cross_products, rung, view.order), add_each)
    matrix, norms = view.finish_scatter(products, rung.dtype)
    return matrix, audit.noise(view.backend, norms, view.length)


def _cross_products(rung: Rung, order: int, backend: Backend, blocks: Iterator[Array]) -> tuple[Array, Audit]:
    total, audit = backend.xp.zeros((order, order)), Audit(rung)
    for block in blocks:
        product = backend.cross(block, rung)
        total += product
        audit.watch(backend, block, product)
        del block, product  # The next ones then reuse their memory, which is still in cache.
    return total, audit
