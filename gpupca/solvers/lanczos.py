"""Block Lanczos with full reorthogonalisation and thick restarts (Golub and Underwood, 1977; Wu and Simon, 2000).

Each step multiplies a (dim, block) block by the symmetric operator, and orthonormalises the result against the basis.
Rayleigh-Ritz on the basis gives the pairs. Some eigenvalue lies within each pair's residual, which is its error.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpupca._types import Array, DType, HostArray
from gpupca.backends.protocol import Backend
from gpupca.errors import Hint, Message, SlowConvergence, TooManyComponents
from gpupca.model.conventions import FLOOR, power_norms
from gpupca.options import Problem
from gpupca.solvers.base import Spectrum
from gpupca.solvers.costs import LanczosOptions, expected_steps, longest_basis
from gpupca.solvers.krylov_basis import Basis

_MIN_STEPS = 3
_DEFLATION_RANGE = 1e-4  # of eigenvalues that one round of deflation finds to the last digit
_ROUGHLY_CONVERGED = 1 / 20  # a residual over its Ritz value
_PLATEAU_WIDTH = 10  # tolerances
_CLUSTER_WIDTH = 200  # target residuals
_NOISE_EDGE = 5  # The largest eigenvalue of pure noise is at most 4 times the mean one.
_MEASURED_VECTORS = 3
_MAX_FOR_RATIO = 1000  # components; to find more takes minutes, which should be asked for with a count
_SUGGESTED_COUNT = 50


class Operator(NamedTuple):
    apply: Callable[[Array], Array]  # float64 columns in and out
    dim: int
    trace: float
    norm: float  # Frobenius norm of the matrix that is really multiplied, which sets the rounding error
    dtype: DType  # of those products
    reference: Callable[[Array], Array] | None = None  # `apply` in float64, if the rounding error must be measured


class Deflation(NamedTuple):
    locked: Array  # (m, dim), the vectors that are already known
    largest: float  # singular value of those, or 0
    null: float  # singular values below this are null


class Ritz(NamedTuple):
    values: HostArray  # (basis,), descending
    coordinates: HostArray  # (basis, basis), the vectors as columns, in the basis
    residuals: HostArray
    rounding: HostArray  # what rounding may add to each residual


def leading(
    backend: Backend, operator: Operator, problem: Problem, options: LanczosOptions, deflation: Deflation | None = None
) -> Spectrum:
    """Iterate until every wanted residual is small. Under deflation, only the pairs near the top are wanted."""
    state = _Iteration(backend, operator, options, deflation)
    shortfalls = []  # at each step, the worst residual over its target
    for step in range(1, 2 * options.steps + 1):
        ritz = state.advance()
        k, targets = _targets(ritz, operator, problem, options.block, deflation)
        if k <= len(targets):
            shortfalls.append(float((ritz.residuals[:k] / targets[:k]).max()))
        if state.is_exhausted or (k <= len(targets) and shortfalls[-1] <= 1 and step >= _MIN_STEPS):
            break
        if problem.variance_ratio and deflation is None:
            _check_ratio(ritz, operator, problem, options)
        may_give_up = options.has_fallback and k <= len(targets)
        if (
            may_give_up
            and _steps_left(shortfalls, step, ritz.values, k, operator.dim, operator.trace, options) > options.steps
        ):
            raise SlowConvergence("the iteration converges too slowly")
        state.restart_if_full(ritz, k)
    else:
        raise SlowConvergence(f"the iteration did not converge in {step} passes")

    k = min(k, len(ritz.values))
    if not state.is_exhausted and _cluster_fills_block(ritz.values[:k], targets, options.block):
        del state  # This frees its basis.
        return leading(backend, operator, problem, options._replace(block=min(4 * options.block, k + 1)), deflation)
    return state.spectrum(ritz, k, _plateau_factors(ritz.values, operator.dim, problem.tol, options.block))


def _targets(
    ritz: Ritz, operator: Operator, problem: Problem, block: int, deflation: Deflation | None
) -> tuple[int, HostArray]:
    """How many pairs must converge, and to what residuals."""
    values = ritz.values
    k = problem.n_wanted(values, operator.trace)
    if deflation is None:
        room = 0.9 * (problem.tol * values - ritz.rounding) / _plateau_factors(values, operator.dim, problem.tol, block)
        return k, np.maximum(room, ritz.rounding / 8 + 1e-300)  # Below that, more steps would gain nothing.
    if values[0] <= deflation.null**2:
        return 1, np.full(len(values), deflation.null**2 / 4 + 1e-300)
    in_range = values >= _DEFLATION_RANGE * values[0]
    k = min(k, int(np.count_nonzero(in_range)) + in_range[-1])  # If the last is in range, so may be one more.
    # Later rounds see what these vectors miss, which must stay well below the promise's floor.
    return k, FLOOR / 20 * max(deflation.largest, values[0] ** 0.5) * values**0.5 + 1e-300


def _plateau_factors(values: HostArray, dim: int, tol: float, block: int) -> HostArray:
    """How many times its residual an unseen eigenvalue may lie above each Ritz value.

    A plateau of equal eigenvalues that fills the block may be as wide as the whole space. One just above it then has
    a weight of only about sqrt(block / dim) in the best Ritz vector, and so shows that much less in the residual.
    """
    widths = values[: max(len(values) - block + 1, 0)] - values[block - 1 :]
    factors = np.ones(len(values))
    for start in np.flatnonzero(widths < _PLATEAU_WIDTH * tol * values[: len(widths)]):
        factors[start : start + block] = 2 * math.sqrt(dim / block)
    return factors


def _cluster_fills_block(values: HostArray, targets: HostArray, block: int) -> bool:
    """A block finds no more copies of an eigenvalue than it has vectors, so that many copies may hide more."""
    first = values[: max(len(values) - block, 0)]
    last = values[block - 1 : -1]
    margin = targets[: len(first)]
    return bool(((first - last <= _CLUSTER_WIDTH * margin) & (first - values[-1] > margin)).any())


def _check_ratio(ritz: Ritz, operator: Operator, problem: Problem, options: LanczosOptions) -> None:
    """Give up once the pairs found show that the ratio needs too many: none to come is larger than the last found."""
    ratio = problem.variance_ratio
    n_found = int(np.cumprod(ritz.residuals <= _ROUGHLY_CONVERGED * ritz.values).sum())
    if not (ratio and n_found and ritz.values[n_found - 1]):
        return
    upper = (ritz.values + ritz.residuals)[:n_found]
    n_needed = int(n_found + (ratio * operator.trace - upper.sum()) / upper[-1])
    room = options.capacity - options.block
    if len(ritz.values) > room:  # The basis is full, so no more will come into view.
        n_needed = max(n_needed, problem.n_wanted(ritz.values, operator.trace))
    if options.has_fallback and expected_steps(n_needed, options.block, problem.tol) > 2 * options.steps:
        raise SlowConvergence("the iteration converges too slowly")
    if n_needed > max(min(room, _MAX_FOR_RATIO), n_found):
        explained = ritz.values[:n_found].sum() / operator.trace
        suggested = max(min(_SUGGESTED_COUNT, options.capacity // 4), 1)
        raise TooManyComponents(
            Message(
                f"{100 * ratio:g}% of the variance needs about {n_needed:,} components or more, too many to find by "
                f"iteration: the first {n_found:,} hold {explained:.1%}. Ask for a count, such as ",
                Hint("n_components", suggested),
                ", or allow more memory.",
            )
        )


def _steps_left(
    shortfalls: list[float], step: int, values: HostArray, k: int, dim: int, trace: float, options: LanczosOptions
) -> float:
    """An optimistic guess, since convergence speeds up as it goes. Its constants are empirical."""
    n_blocks = k / options.block
    if step < 2 + n_blocks:
        return 0
    mean_unseen = (trace - values.sum()) / max(dim - len(values), 1)
    if values[k - 1] < _NOISE_EDGE * mean_unseen:
        return 20 + 5 * n_blocks - step
    rate = math.log(shortfalls[-3] / shortfalls[-1]) if len(shortfalls) >= 3 else math.inf  # twice that of one step
    return math.log(shortfalls[-1]) / max(rate, 0.5)


class _Iteration:
    def __init__(
        self, backend: Backend, operator: Operator, options: LanczosOptions, deflation: Deflation | None
    ) -> None:
        locked = backend.xp.zeros((0, operator.dim)) if deflation is None else deflation.locked
        self.operator = operator
        self.capacity = options.capacity
        self.basis = Basis(backend, options.capacity, locked, np.random.default_rng([options.seed, len(locked)]))
        self.block = self.basis.random_block(min(options.block, self.basis.max_size))  # (block, dim), the next vectors
        self._n_steps = 0
        self._rounding = 4 * float(np.finfo(operator.dtype).eps) * operator.norm  # of a product, over norm(A @ v)
        self._product_squares = np.zeros(0)  # norm(A @ v)**2 of the products that each basis vector is made of
        self._start = np.eye(len(self.block))  # the first block, in the basis
        self._dropped: list[tuple[HostArray, HostArray]] = []  # at each restart: Ritz values, and their weights

    @property
    def is_exhausted(self) -> bool:
        """Whether the basis spans the whole space."""
        return not len(self.block)

    def advance(self) -> Ritz:
        basis = self.basis
        size = len(self.block)
        if len(basis) + size > self.capacity:
            raise SlowConvergence("the Krylov basis does not fit in memory")
        product = basis.backend.xp.ascontiguousarray(self.operator.apply(self.block.T).T)
        self._n_steps += 1
        if self.operator.reference and self._n_steps == min(2, math.ceil(basis.max_size / size)):
            self._measure_rounding(self.operator.reference, product)
        self.block, remainder = basis.extend(self.block, product)

        values, coordinates = np.linalg.eigh(basis.projection)
        values = np.maximum(values[::-1], 0)
        coordinates = coordinates[:, ::-1]
        unit = values[0] or 1.0
        residuals = unit * np.linalg.norm(remainder / unit @ coordinates[-size:], axis=0)

        self._product_squares = np.append(self._product_squares, abs(basis.projection.diagonal()[-size:]))
        product_norms = np.sqrt(self._product_squares @ coordinates**2) + (values[0] / self.operator.dim) ** 0.5
        return Ritz(values, coordinates, residuals, self._rounding * product_norms + 2.0**-50 * values[0])

    def _measure_rounding(self, reference: Callable[[Array], Array], product: Array) -> None:
        """The second block leans to the leading pairs, whose sums are the least mixed in sign, and so round worst."""
        xp = self.basis.backend.xp
        squares = abs((self.block * product).sum(axis=1))
        chosen = xp.argsort(-squares)[:_MEASURED_VECTORS]
        errors = xp.linalg.norm(reference(self.block[chosen].T).T - product[chosen], axis=1)
        self._rounding = max(self._rounding, 3 * float((errors / (xp.sqrt(squares[chosen]) + 1e-300)).max()))

    def restart_if_full(self, ritz: Ritz, k: int) -> None:
        """Keep only the leading Ritz vectors, when memory or the cost of a long basis calls for it."""
        block = len(self.block)
        limit = min(self.capacity, longest_basis(k, block))
        if len(self.basis) + block <= limit or limit >= self.basis.max_size:
            return
        keep = min(k + (limit - k) // 3, limit - block)
        if keep < k:
            raise SlowConvergence("the Krylov basis does not fit in memory")
        start = self._start_in(ritz)
        self._dropped.append((ritz.values[keep:], (start[keep:] ** 2).mean(axis=1)))
        self._start = start[:keep]
        self._product_squares = self._product_squares @ ritz.coordinates[:, :keep] ** 2
        self.basis.restart(ritz.values[:keep], ritz.coordinates[:, :keep])

    def _start_in(self, ritz: Ritz) -> HostArray:
        return ritz.coordinates[: len(self._start)].T @ self._start

    def spectrum(self, ritz: Ritz, k: int, plateau_factors: HostArray) -> Spectrum:
        values = ritz.values[:k] ** 0.5
        misfit = (plateau_factors * ritz.residuals + ritz.rounding)[:k]
        errors = misfit / np.maximum(values, misfit**0.5 + 1e-300)
        return Spectrum(values, self.basis.combine(ritz.coordinates[:, :k]).T, errors, self._tail_norms(ritz, k))

    def _tail_norms(self, ritz: Ritz, k: int) -> HostArray:
        """Stochastic Lanczos quadrature: the random first block's weight on a Ritz value counts those near it."""
        size = self.basis.max_size
        counts = size * (self._start_in(ritz) ** 2).mean(axis=1)
        is_single = (ritz.residuals <= _ROUGHLY_CONVERGED * ritz.values) & (counts < 3)
        counts[is_single] = 1
        nodes = np.concatenate([ritz.values[k:], *(values for values, _ in self._dropped)])
        weights = np.concatenate([counts[k:], *(size * weights for _, weights in self._dropped)])
        norms = power_norms(nodes, weights)
        norms[0] = abs(self.operator.trace - ritz.values[:k].sum())
        return np.minimum.accumulate(norms)
