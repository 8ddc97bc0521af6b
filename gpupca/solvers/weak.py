"""Find the few weakest pairs again, unsquared, in one thin pass.

Columns that add up to a constant, as shares and one-hot codes do, leave a null direction that a covariance matrix
can place only to 1e-8 of the largest deviation. QR of the whole matrix would settle it at several times the cost.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gpupca.backends.base import Array, Backend
from gpupca.model.rules import FLOOR, allowed_error
from gpupca.solvers import qr
from gpupca.solvers.spectrum import Spectrum
from gpupca.sources.dtypes import F64
from gpupca.views.base import View

_STRONG = 2e-3  # of the largest value: what such pairs leak into the weak ones is below the promise's floor


def refined(view: View, spectrum: Spectrum, tol: float, count: int) -> Spectrum:
    """`spectrum` has every pair, from float64 products, and `count` of them are wanted."""
    values, errors, backend = spectrum.values, spectrum.errors, view.backend
    doubtful = (errors > allowed_error(values, tol))[:count]
    strong = min(int(doubtful.argmax()), int(np.count_nonzero(values > _STRONG * values[0]))) if doubtful.any() else 0
    if not strong or 2 * strong < len(values):
        return spectrum
    weak = backend.xp.ascontiguousarray(spectrum.vectors[:, strong:])
    triangle = view.fold(F64, partial(_thin_triangle, view.lift(weak)), qr.merge, for_qr=True)
    found, turn = backend.svd(triangle)
    found = backend.to_host(found)
    if len(found) < len(values) - strong:
        return spectrum
    # The strong pairs' errors are how far the weak vectors lean on them. That can only raise a weak value.
    leak = float(np.linalg.norm(errors[:strong]))
    weak_errors = np.minimum(leak**2 / (found + 1e-300), leak) + found * leak / values[strong - 1]
    weak_errors[found <= FLOOR * values[0]] = 0
    vectors = backend.xp.concatenate([spectrum.vectors[:, :strong], backend.matmul(weak, turn)], axis=1)
    values, errors = np.append(values[:strong], found), np.append(errors[:strong], weak_errors)
    return Spectrum(values, vectors, errors, spectrum.rest)


def _thin_triangle(lift: Array, backend: Backend, blocks: Iterator[Array]) -> Array:
    right = backend.asarray(lift)
    return qr.triangulate(backend, (backend.matmul(block, right) for block in blocks))
