"""Block Lanczos with thick restarts, for the leading eigenpairs of A.T @ A given only its products."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpupca.backends.base import Array, Backend
from gpupca.errors import SlowConvergence, TooManyComponents
from gpupca.model.rules import FLOOR
from gpupca.solvers.basis import Basis
from gpupca.solvers.spectrum import Spectrum, Wanted, power_norms

_STAGE_RANGE = 1e-4  # of eigenvalues that one stage finds to the last digit
_MEASURED_VECTORS = 3
_MOST_FOR_SHARE = 1000  # components; to find more takes minutes, which should be asked for with a count


class Operator(NamedTuple):
    apply: Callable[[Array], Array]  # float64 columns in and out
    order: int
    trace: float
    norm: float  # Frobenius norm of the matrix that is really multiplied, which sets the rounding
    dtype: np.dtype[Any]  # of those products
    finer: Callable[[Array], Array] | None = None  # the same in float64, if their rounding must be measured


class Limits(NamedTuple):
    block: int
    capacity: int  # basis vectors that memory allows
    steps: int  # that it should take; it is given twice as many
    direct_waits: bool = False  # give up as soon as `steps` look too few
    seed: int = 0


class Stage(NamedTuple):
    """One slice of a spectrum too steep to find at once."""

    locked: Array  # the vectors of the stages before, as rows
    top: float  # the largest singular value of all, if there were stages before
    null: float  # singular values below this are null


def block_size(count: int, order: int, sparse: bool = False) -> int:
    """Narrow blocks need the fewest products, and wide ones the fewest passes. Sparse products gain less from width."""
    return min(16 if count <= (96 if sparse else 32) else 32, order)


def expected_steps(count: int, block: int, tol: float) -> float:
    """On a spectrum that falls as real data's do."""
    return 1.5 - 0.7 * math.log10(tol) + 3.5 * count / block


def longest_basis(count: int, block: int) -> int:
    """Beyond it, orthogonalising costs more than a restart loses."""
    return max(4 * count, 2 * count + 10 * block)


class Ritz(NamedTuple):
    values: Array  # all of them, falling
    coordinates: Array
    residuals: Array
    noise: Array  # what rounding may add to each residual


def leading(
    backend: Backend, operator: Operator, wanted: Wanted, limits: Limits, stage: Stage | None = None
) -> Spectrum:
    """Iterate until every wanted residual is small. In a stage, only the pairs near the top are wanted."""
    run = _Run(backend, operator, limits, stage)
    shortfalls = []
    for step in range(1, 2 * limits.steps + 1):
        ritz = run.advance()
        count, targets = _goal(ritz, operator, wanted, limits.block, stage)
        if wanted.share and stage is None and len(run.block):
            _check_share(ritz, operator, wanted, limits)
        if count <= len(targets):
            shortfalls.append(float((ritz.residuals[:count] / targets[:count]).max()))
            if not len(run.block) or (shortfalls[-1] <= 1 and step >= 3):
                break
            if (
                limits.direct_waits
                and _steps_left(shortfalls, step, ritz.values, count, operator, limits) > limits.steps
            ):
                raise SlowConvergence("the iteration converges too slowly")
        elif not len(run.block):
            break
        run.make_room(ritz, count)
    else:
        raise SlowConvergence(f"the iteration did not converge in {step} passes")

    count = min(count, len(ritz.values))
    if len(run.block) and _crowded(ritz.values[:count], targets, limits.block):
        wider = limits._replace(block=min(4 * limits.block, count + 1))
        del run  # Frees its basis.
        return leading(backend, operator, wanted, wider, stage)
    return run.spectrum(ritz, count, _hiding(ritz.values, operator, wanted.tol, limits.block))


def _goal(ritz: Ritz, operator: Operator, wanted: Wanted, block: int, stage: Stage | None) -> tuple[int, Array]:
    """How many pairs must converge, and to what residuals."""
    values = ritz.values
    count = wanted.among(values, operator.trace)
    if stage is None:
        room = 0.9 * (wanted.tol * values - ritz.noise) / _hiding(values, operator, wanted.tol, block)
        return count, np.maximum(room, ritz.noise / 8 + 1e-300)
    if values[0] <= stage.null**2:
        return 1, np.full(len(values), stage.null**2 / 4 + 1e-300)
    count = min(
        count, int(np.count_nonzero(values >= _STAGE_RANGE * values[0])) + (values[-1] >= _STAGE_RANGE * values[0])
    )
    # Later stages see what these vectors miss, which must stay below the promise's floor.
    return count, FLOOR / 20 * max(stage.top, values[0] ** 0.5) * values**0.5 + 1e-300


def _hiding(values: Array, operator: Operator, tol: float, block: int) -> Array:
    """How many times its residual an unseen eigenvalue may lie above each Ritz value.

    A plateau of equal eigenvalues that fills the block may be as wide as the whole order. One just above it then has
    a weight of only about sqrt(block / order) in the best Ritz vector, and so shows that much less in the residual.
    """
    spreads = values[: max(len(values) - block + 1, 0)] - values[block - 1 :]
    factors = np.ones(len(values))
    for start in np.flatnonzero(spreads < 10 * tol * values[: len(spreads)]):
        factors[start : start + block] = 2 * math.sqrt(operator.order / block)
    return factors


def _check_share(ritz: Ritz, operator: Operator, wanted: Wanted, limits: Limits) -> None:
    """Give up once the pairs found show that the share needs too many: none to come is larger than the last found."""
    assert wanted.share
    found = int(np.cumprod(ritz.residuals <= ritz.values / 20).sum())
    if not found or not ritz.values[found - 1]:
        return
    held = (ritz.values + ritz.residuals)[:found]
    least = found + (wanted.share * operator.trace - held.sum()) / held[-1]
    room = limits.capacity - limits.block
    if len(ritz.values) > room:  # The basis is full, so no more will come into view.
        least = max(least, wanted.among(ritz.values, operator.trace))
    if limits.direct_waits and expected_steps(int(least), limits.block, wanted.tol) > 2 * limits.steps:
        raise SlowConvergence("the iteration converges too slowly")
    if least > max(min(room, _MOST_FOR_SHARE), found):
        raise TooManyComponents(
            f"{100 * wanted.share:g}% of the variance needs about {int(least):,} components or more, too many to "
            f"find by iteration: the first {found:,} hold {ritz.values[:found].sum() / operator.trace:.1%}. "
            f"Ask for a count, such as n_components={max(min(50, limits.capacity // 4), 1)}, or allow more memory."
        )


def _steps_left(
    shortfalls: list[float], step: int, values: Array, count: int, operator: Operator, limits: Limits
) -> float:
    """A hopeful guess, since convergence speeds up as it goes."""
    blocks, unseen = count / limits.block, (operator.trace - values.sum()) / max(operator.order - len(values), 1)
    if step < 2 + blocks:
        return 0
    if values[count - 1] < 5 * unseen:  # It lies in the noise, whose edge is at most 4 times its mean.
        return 20 + 5 * blocks - step
    rate = math.log(shortfalls[-3] / shortfalls[-1]) / 2 if len(shortfalls) >= 3 else math.inf
    return math.log(shortfalls[-1]) / max(2 * rate, 0.5)


def _crowded(values: Array, targets: Array, block: int) -> bool:
    """A block finds no more copies of an eigenvalue than it has vectors, so as many copies may hide more."""
    first, last = values[: max(len(values) - block, 0)], values[block - 1 : -1]
    margin = targets[: len(first)]
    return bool(((first - last <= 200 * margin) & (first - values[-1] > margin)).any())


class _Run:
    def __init__(self, backend: Backend, operator: Operator, limits: Limits, stage: Stage | None) -> None:
        self.operator, self.limits = operator, limits
        locked = backend.xp.zeros((0, operator.order)) if stage is None else stage.locked
        self.basis = Basis(backend, limits.capacity, locked, np.random.default_rng([limits.seed, len(locked)]))
        self.block = self.basis.random_block(min(limits.block, self.basis.room))
        self._energy = np.zeros(0)  # of the products that each basis vector is made of
        self._start = np.eye(len(self.block))  # the first block, in the basis
        self._dropped: list[tuple[Array, Array]] = []
        self._rounding = 4 * float(np.finfo(operator.dtype).eps) * operator.norm  # of a product, over norm(A @ v)
        self._steps = 0

    def advance(self) -> Ritz:
        size, operator, basis = len(self.block), self.operator, self.basis
        if len(basis) + size > self.limits.capacity:
            raise SlowConvergence("the Krylov basis does not fit in memory")
        product = basis.backend.xp.ascontiguousarray(operator.apply(self.block.T).T)
        self._steps += 1
        if operator.finer and self._steps == min(2, math.ceil(basis.room / size)):
            self._measure_rounding(operator.finer, product)
        self.block, missed = basis.extend(self.block, product)
        values, coordinates = np.linalg.eigh(basis.projection)
        values, coordinates = np.maximum(values[::-1], 0), coordinates[:, ::-1]
        self._energy = np.append(self._energy, abs(basis.projection.diagonal()[-size:]))
        noise = self._rounding * (np.sqrt(self._energy @ coordinates**2) + (values[0] / operator.order) ** 0.5)
        unit = values[0] or 1.0
        residuals = unit * np.linalg.norm(missed / unit @ coordinates[-size:], axis=0)
        return Ritz(values, coordinates, residuals, noise + 2.0**-50 * values[0])

    def _measure_rounding(self, finer: Callable[[Array], Array], product: Array) -> None:
        """The second block leans to the leading pairs, whose sums are the least mixed in sign, and so round worst."""
        xp, energies = self.basis.backend.xp, abs((self.block * product).sum(axis=1))
        chosen = xp.argsort(-energies)[:_MEASURED_VECTORS]
        errors = xp.linalg.norm(finer(self.block[chosen].T).T - product[chosen], axis=1)
        self._rounding = max(self._rounding, 3 * float((errors / (xp.sqrt(energies[chosen]) + 1e-300)).max()))

    def make_room(self, ritz: Ritz, count: int) -> None:
        """Restart when memory, or the cost of a long basis, calls for it."""
        size, block = len(self.basis), len(self.block)
        limit = min(self.limits.capacity, longest_basis(count, block))
        if size + block <= limit or limit >= self.basis.room:
            return
        keep = min(count + (limit - count) // 3, limit - block)
        if keep < count:
            raise SlowConvergence("the Krylov basis does not fit in memory")
        start = self._start_in(ritz)
        self._dropped.append((ritz.values[keep:], (start[keep:] ** 2).mean(axis=1)))
        self._start, self._energy = start[:keep], self._energy @ ritz.coordinates[:, :keep] ** 2
        self.basis.restart(ritz.values[:keep], ritz.coordinates[:, :keep])

    def _start_in(self, ritz: Ritz) -> Array:
        return ritz.coordinates[: len(self._start)].T @ self._start

    def spectrum(self, ritz: Ritz, count: int, hiding: Array) -> Spectrum:
        values, misfit = ritz.values[:count] ** 0.5, (hiding * ritz.residuals + ritz.noise)[:count]
        errors = misfit / np.maximum(values, misfit**0.5 + 1e-300)
        return Spectrum(values, self.basis.combine(ritz.coordinates[:, :count]).T, errors, self._rest(ritz, count))

    def _rest(self, ritz: Ritz, count: int) -> Array:
        """The first block was random, so its weight on each Ritz value counts the eigenvalues near that value."""
        counts = self.basis.room * (self._start_in(ritz) ** 2).mean(axis=1)
        counts[(ritz.residuals <= ritz.values / 20) & (counts < 3)] = 1  # found, so no need to estimate
        nodes = [(ritz.values[count:], counts[count:])]
        nodes += [(values, self.basis.room * weights) for values, weights in self._dropped]
        norms = power_norms(*map(np.concatenate, zip(*nodes, strict=True)))
        norms[0] = abs(self.operator.trace - ritz.values[:count].sum())
        return np.minimum.accumulate(norms)
