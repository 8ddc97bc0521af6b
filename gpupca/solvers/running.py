"""A summary of rows that cannot be read again, from which any PCA of them follows.

Each chunk is judged while it is in hand. Its scatter matrix is kept if rounding cannot matter to the answer,
whatever comes later; otherwise its QR triangle is.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpupca.backends.base import FLOAT64, Array, Backend, Rung
from gpupca.backends.cpu import CPU
from gpupca.errors import PrecisionError
from gpupca.solvers import covariance, eigen, qr
from gpupca.solvers.rounding import LEAST_REST, Noise, largest_scaled_error
from gpupca.solvers.spectrum import Spectrum, Wanted
from gpupca.views.base import View
from gpupca.views.moments import Moments, Recipe


@dataclass(frozen=True, eq=False)
class Summary:
    """Host arrays. The scatter about the mean is `scatter + root.T @ root`."""

    count: float
    origin: Array  # the mean is origin + offset, which keeps digits that one float64 would lose
    offset: Array
    scatter: Array
    root: Array
    absolute: float = 0.0  # bound on the error of `scatter` from the chunks that are not covered by `relative`
    relative: float = 0.0  # bound on the rest of it, in any direction, as a share of the variance there
    least: float = 0.0  # the last eigenvalue that is wanted is known to be at least this

    def merge(self, other: "Summary") -> "Summary":
        count = self.count + other.count
        step = (other.origin - self.origin) + (other.offset - self.offset)
        # The step between the means may dwarf all else, so it is never squared.
        root = np.vstack([self.root, other.root, step * (self.count * other.count / count) ** 0.5])
        return Summary(
            count,
            self.origin,
            self.offset + step * (other.count / count),
            self.scatter + other.scatter,
            CPU.triangle(root) if len(root) > 2 * root.shape[1] else root,
            self.absolute + other.absolute,
            max(self.relative, other.relative),
            max(self.least, other.least),
        )

    def moments(self, recipe: Recipe) -> Moments:
        squares = self.scatter.diagonal() + (self.root**2).sum(axis=0)
        return Moments(recipe, self.count, self.origin + self.offset, np.zeros_like(squares), squares)


def by_products(view: View, rung: Rung, wanted: Wanted, before: Summary | None, merges: bool = False) -> Summary:
    """A chunk's summary from its cross-products, or PrecisionError if they are too coarse.

    `merges` says that the stream may yet be merged with others, which have spent error budgets of their own.
    """
    backend = view.backend
    matrix, noise = covariance.scatter(view, rung)
    error = largest_scaled_error(backend, matrix, noise)
    summary = _summary(view.moments, backend.to_host(matrix), np.zeros((0, view.order)))
    if view.recipe.scale is False:
        absolute = error * float(noise.norms.max()) ** 2
        needed = (absolute + (before.absolute if before else 0)) / wanted.tol
        least = before.least if before else 0.0
        if least < needed:
            scatter = summary.scatter + (before.scatter if before else 0)
            counted = merges and wanted.share is None  # The bound for a share adds up as it is.
            least = _mean_from(backend, scatter, wanted.count) if counted else _least_wanted(scatter, wanted)
            if least >= needed and rung != FLOAT64 and _leaves_too_little(scatter, wanted):
                least = 0.0
        if least >= needed:
            return replace(summary, absolute=absolute, least=least)
    if not _exceeds(backend, matrix, noise.norms, 2 * error / wanted.tol):
        raise PrecisionError(f"{rung.name} products are too coarse for this chunk")
    return replace(summary, relative=wanted.tol / 2)


def by_qr(view: View) -> Summary:
    root = view.backend.to_host(qr.root(view))
    return _summary(view.moments, np.zeros((view.order, view.order)), root)


def _summary(moments: Moments, scatter: Array, root: Array) -> Summary:
    return Summary(moments.count, moments.shift, moments.offset, scatter, root)


def _least_wanted(scatter: Array, wanted: Wanted) -> float:
    """A lower bound on the last wanted eigenvalue. More rows can only raise it."""
    order = len(scatter)
    if wanted.share is not None:
        return (1 - wanted.share) * scatter.trace() / order
    if 2 * wanted.count > order:
        return 0.0
    return float(_leading_from_below(scatter, wanted.count)[0])


def _leaves_too_little(scatter: Array, wanted: Wanted) -> bool:
    """Whether the variance beyond k, which sets the noise level and Q's limit, may be lost in float32's rounding."""
    # A fraction reaches so steep a fall only through components that each hold more than it leaves.
    count = wanted.count if wanted.share is None else int(1 / (1 - wanted.share)) + 1
    held = _leading_from_below(scatter, min(count, len(scatter) - 1)).sum()
    return bool(scatter.trace() - held < LEAST_REST * scatter.trace())


def _leading_from_below(scatter: Array, count: int) -> Array:
    """Lower bounds on the leading eigenvalues, rising. They are sharp where a steep fall follows."""
    basis = np.random.default_rng(0).standard_normal((len(scatter), count))
    for _ in range(2):
        basis = np.linalg.qr(scatter @ basis)[0]
    return np.linalg.eigvalsh(basis.T @ scatter @ basis)


def _mean_from(backend: Backend, scatter: Array, count: int) -> float:
    """The mean of the eigenvalues from the last wanted one down: a lower bound on it that adds up over streams.

    The eigenvalue itself does not, since each stream's may lie in another direction.
    """
    above = float(backend.eigh(backend.asarray(scatter), count)[0][:-1].sum())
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
    root = backend.asarray(summary.root)
    matrix = moments.finish_scatter(backend, backend.asarray(summary.scatter) + root.T @ root)
    noise = Noise.of_float64(abs(matrix.diagonal()) ** 0.5)
    return _with_past_errors(eigen.leading(backend, matrix, noise, wanted), summary, moments)


def solve_unsquared(backend: Backend, summary: Summary, moments: Moments, wanted: Wanted) -> Spectrum:
    norms = np.sqrt(abs(summary.scatter.diagonal()))
    inverse = 1 / (norms + (norms == 0))
    values, vectors = map(
        backend.to_host, backend.eigh(backend.asarray(summary.scatter * inverse * inverse[:, None]), len(norms))
    )
    root = np.vstack([np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * norms, summary.root])
    root = backend.triangle(moments.finish_root(backend, backend.asarray(root)))
    return _with_past_errors(qr.singular_pairs(backend, root, wanted), summary, moments)


def _with_past_errors(spectrum: Spectrum, summary: Summary, moments: Moments) -> Spectrum:
    absolute = summary.absolute * (1 if moments.factor is None else moments.factor.max() ** 2)
    past = summary.relative * spectrum.values + absolute / np.maximum(2 * spectrum.values, absolute**0.5 + 1e-300)
    return replace(spectrum, errors=spectrum.errors + past)
