"""A summary of rows that cannot be read again, from which any PCA of them follows.

Each chunk is judged while it is in hand. Its scatter matrix is kept if rounding cannot matter to the answer,
whatever comes later; otherwise its QR triangle is.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca import backends
from gpupca.backends.base import FLOAT64, Array, Backend, Rung
from gpupca.backends.cpu import CPU
from gpupca.errors import PrecisionError
from gpupca.solvers import covariance, eigen, qr
from gpupca.solvers.rounding import LEAST_REST, Noise, largest_errors, resolution
from gpupca.solvers.spectrum import Spectrum, Wanted
from gpupca.sources import foreign
from gpupca.views.base import View
from gpupca.views.moments import Moments, Recipe


@dataclass(frozen=True, eq=False)
class Summary:
    """The scatter about the mean is `scatter + root.T @ root`. Those two stay on the device that made them."""

    count: float
    origin: Array  # the mean is origin + offset, which keeps digits that one float64 would lose
    offset: Array
    scatter: Array
    root: Array
    absolute: float = 0.0  # bound on the error of `scatter` from the chunks that are not covered by `relative`
    relative: float = 0.0  # bound on the rest of it, in any direction, as a share of the variance there
    least: float = 0.0  # the last eigenvalue that is wanted is known to be at least this
    inputs: float = 0.0  # error of a singular pair from the values that were rounded in the chunks of `absolute`

    @property
    def card(self) -> int | None:
        return foreign.card(self.scatter)

    def on(self, backend: Backend) -> "Summary":
        with backend.active():
            return replace(self, scatter=backend.asarray(self.scatter), root=backend.asarray(self.root))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle opens on a machine with no card."""
        return vars(self.on(CPU))

    def merge(self, other: "Summary") -> "Summary":
        home, count = backends.holding(self.card), self.count + other.count
        other = other.on(home)
        step = (other.origin - self.origin) + (other.offset - self.offset)
        with home.active():
            # The step between the means may dwarf all else, so it is never squared.
            between = home.asarray(step[None] * (self.count * other.count / count) ** 0.5)
            root = home.xp.concatenate([self.root, other.root, between])
            return Summary(
                count,
                self.origin,
                self.offset + step * (other.count / count),
                self.scatter + other.scatter,
                home.triangle(root) if len(root) > 2 * root.shape[1] else root,
                self.absolute + other.absolute,
                max(self.relative, other.relative),
                max(self.least, other.least),
                max(self.inputs, other.inputs),  # Independent errors: they average over the chunks, and do not add.
            )

    def moments(self, recipe: Recipe) -> Moments:
        with (home := backends.holding(self.card)).active():
            squares = home.to_host(self.scatter.diagonal() + (self.root**2).sum(axis=0))
        return Moments(recipe, self.count, self.origin + self.offset, np.zeros_like(squares), squares)


def by_products(view: View, rung: Rung, wanted: Wanted, before: Summary | None, merges: bool = False) -> Summary:
    """A chunk's summary from its cross-products, or PrecisionError if they are too coarse.

    `merges` says that the stream may yet be merged with others, which have spent error budgets of their own.
    """
    backend, tol = view.backend, wanted.tol
    matrix, noise = covariance.scatter(view, rung, int(before.count) if before else 0)
    summary = _summary(view.moments, matrix, backend.xp.zeros((0, view.order)))
    if view.recipe.scale is False:
        absolute, inputs = largest_errors(backend, matrix, noise, backend.xp.ones(view.order))
        needed = max((absolute + (before.absolute if before else 0)) / tol, (2 * inputs / tol) ** 2)
        least = before.least if before else 0.0
        if least < needed:
            least = _least(backend, matrix + before.scatter if before else matrix, rung, wanted, needed, merges)
        if least >= needed:
            return replace(summary, absolute=absolute, least=least, inputs=inputs)
    sums, inputs = largest_errors(backend, matrix, noise, noise.norms)
    if not _exceeds(backend, matrix, noise.norms, max(2 * sums / tol, (4 * inputs / tol) ** 2)):
        raise PrecisionError(f"{rung.name} products are too coarse for this chunk")
    return replace(summary, relative=tol / 2)


def by_qr(view: View) -> Summary:
    root = qr.root(view)
    return _summary(view.moments, view.backend.xp.zeros((view.order, view.order)), root)


def _summary(moments: Moments, scatter: Array, root: Array) -> Summary:
    return Summary(moments.count, moments.shift, moments.offset, scatter, root)


def _least(backend: Backend, scatter: Array, rung: Rung, wanted: Wanted, needed: float, merges: bool) -> float:
    """A lower bound on the last wanted eigenvalue, or 0 if the rung cannot tell what is left out."""
    counted = merges and wanted.share is None  # The bound for a share adds up as it is.
    least = _mean_from(backend, scatter, wanted.count) if counted else _least_wanted(backend, scatter, wanted)
    return 0.0 if least >= needed and rung != FLOAT64 and _leaves_too_little(backend, scatter, rung, wanted) else least


def _least_wanted(backend: Backend, scatter: Array, wanted: Wanted) -> float:
    """A lower bound on the last wanted eigenvalue. More rows can only raise it."""
    order = len(scatter)
    if wanted.share is not None:
        return (1 - wanted.share) * float(scatter.trace()) / order
    if 2 * wanted.count > order:
        return 0.0
    return float(_leading_from_below(backend, scatter, wanted.count)[0])


def _leaves_too_little(backend: Backend, scatter: Array, rung: Rung, wanted: Wanted) -> bool:
    """Whether the variance beyond k, which sets the noise level and Q's limit, may be lost in the rung's rounding."""
    # A fraction reaches so steep a fall only through components that each hold more than it leaves.
    count = wanted.count if wanted.share is None else int(1 / (1 - wanted.share)) + 1
    total, held = float(scatter.trace()), _leading_from_below(backend, scatter, min(count, len(scatter) - 1)).sum()
    return bool(total - held < LEAST_REST * resolution(rung) * total)


def _leading_from_below(backend: Backend, scatter: Array, count: int) -> Array:
    """Lower bounds on the leading eigenvalues, rising. They are sharp where a steep fall follows."""
    if not count:
        return np.zeros(0)
    basis = backend.asarray(np.random.default_rng(0).standard_normal((len(scatter), count)))
    for _ in range(2):
        basis = backend.xp.linalg.qr(scatter @ basis)[0]
    return np.linalg.eigvalsh(backend.to_host(basis.T @ scatter @ basis))


def _mean_from(backend: Backend, scatter: Array, count: int) -> float:
    """The mean of the eigenvalues from the last wanted one down: a lower bound on it that adds up over streams.

    The eigenvalue itself does not, since each stream's may lie in another direction.
    """
    above = float(backend.eigh(scatter, count)[0][:-1].sum())
    return (float(scatter.trace()) * (1 - 2.0**-45) - above) / (len(scatter) - count + 1)


def _exceeds(backend: Backend, matrix: Array, norms: Array, bound: float) -> bool:
    """Whether every eigenvalue is above `bound`, once the columns that vary are divided by their norms."""
    dead = norms == 0
    inverse = 1 / (norms + dead)
    try:
        backend.cholesky(matrix * inverse * inverse[:, None] + backend.xp.diag(dead - bound * ~dead))
    except np.linalg.LinAlgError:
        return False
    return True


def solve_squared(backend: Backend, summary: Summary, moments: Moments, wanted: Wanted) -> Spectrum:
    matrix = moments.finish_scatter(backend, summary.scatter + summary.root.T @ summary.root)
    noise = Noise.of_float64(abs(matrix.diagonal()) ** 0.5)
    return _with_past_errors(eigen.leading(backend, matrix, noise, wanted), summary, moments)


def solve_unsquared(backend: Backend, summary: Summary, moments: Moments, wanted: Wanted) -> Spectrum:
    xp, norms = backend.xp, abs(summary.scatter.diagonal()) ** 0.5
    inverse = 1 / (norms + (norms == 0))
    values, vectors = backend.eigh(summary.scatter * inverse * inverse[:, None], len(norms))
    root = xp.concatenate([xp.sqrt(xp.maximum(values, 0))[:, None] * vectors.T * norms, summary.root])
    root = backend.triangle(moments.finish_root(backend, root))
    return _with_past_errors(qr.singular_pairs(backend, root, wanted), summary, moments)


def _with_past_errors(spectrum: Spectrum, summary: Summary, moments: Moments) -> Spectrum:
    factor = 1 if moments.factor is None else moments.factor.max()
    absolute = summary.absolute * factor**2
    past = absolute / np.maximum(2 * spectrum.values, absolute**0.5 + 1e-300)
    # These two belong to different chunks, each with only its own part of the variance.
    past += np.maximum(summary.relative * spectrum.values, summary.inputs * factor)
    return replace(spectrum, errors=spectrum.errors + past)
