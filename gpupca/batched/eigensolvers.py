"""Leading eigenpairs of a stack of positive semidefinite matrices, (members, order, order), each of trace 1.

The smallest take Jacobi's method across all members at once, since a library call for each costs more than solving it.
A few pairs of larger ones take Chebyshev-filtered subspace iteration (Zhou and Saad, 2006). The rest go to the library.
"""

import math
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import Array
from gpupca.backends.stacks import Stacks
from gpupca.model.conventions import are_orthonormal

JACOBI_ORDER = 4
_MIN_SWEEPS, _MAX_SWEEPS = 3, 12
_DEGREE = 6  # of the polynomial between two orthonormalisations
_MAX_ROUNDS = 16
_MARGIN = 100  # Residuals so far below `tol` leave no larger eigenvalue hiding behind a small overlap with the basis.


class Pairs(NamedTuple):
    values: Array  # (members, k), descending
    vectors: Array  # (members, order, k)
    residuals: Array  # (members, k); infinite if the vectors are not orthonormal

    def store(self, members: Array, pairs: "Pairs") -> None:
        for whole, part in zip(self, pairs, strict=True):
            whole[members] = part


def leading(stacks: Stacks, matrices: Array, k: int, tol: float, seed: int) -> Pairs:
    xp = stacks.xp
    n_members, order, _ = matrices.shape
    block = k + max(4, k // 2)
    if order < 3 * block:
        return _direct(stacks, matrices, k)
    found = Pairs(xp.empty((n_members, k)), xp.empty((n_members, order, k)), xp.empty((n_members, k)))
    start = xp.asarray(np.random.default_rng(seed).standard_normal((order, block)))
    unconverged = _iterate(stacks, matrices, xp.broadcast_to(start, (n_members, order, block)), tol, found)
    if len(unconverged):  # The spectrum is flat, so the direct solver is cheaper.
        found.store(unconverged, _direct(stacks, matrices[unconverged], k))
    return found


def _direct(stacks: Stacks, matrices: Array, k: int) -> Pairs:
    values, vectors = jacobi(stacks.xp, matrices) if matrices.shape[1] <= JACOBI_ORDER else stacks.eigh(matrices)
    return _with_residuals(stacks, matrices, values[:, :k], vectors[..., :k])


def _with_residuals(stacks: Stacks, matrices: Array, values: Array, vectors: Array) -> Pairs:
    differences = stacks.matmul(matrices, vectors)
    differences -= vectors * values[:, None]
    residuals = stacks.squares(differences) ** 0.5
    return Pairs(values, vectors, stacks.xp.where(are_orthonormal(vectors)[:, None], residuals, np.inf))


def _iterate(stacks: Stacks, matrices: Array, basis: Array, tol: float, found: Pairs) -> Array:
    """Each member leaves once it has converged. Those that never do are returned."""
    xp = stacks.xp
    n_members, order, block = basis.shape
    k = found.values.shape[1]
    members = xp.arange(n_members)
    cutoff = xp.zeros((n_members, 1))
    n_unchecked = 2 if tol >= 1e-6 else 3  # rounds that are seldom enough
    for step in range(n_unchecked + min(order // block, _MAX_ROUNDS)):
        basis = stacks.orthonormalise(_filtered(stacks, matrices, basis, cutoff, _DEGREE if step else _DEGREE // 2))
        if step < n_unchecked:
            last = basis[..., -1:]
            cutoff = stacks.matmul(last.mT, stacks.matmul(matrices, last))[:, 0]
            continue
        values, rotation = stacks.eigh(stacks.matmul(basis.mT, stacks.matmul(matrices, basis)))
        basis = stacks.matmul(basis, rotation)
        pairs = _with_residuals(stacks, matrices, values[:, :k], basis[..., :k])
        found.store(members, pairs)
        left = xp.flatnonzero(~(pairs.residuals <= tol / _MARGIN * pairs.values + 2.0**-49).all(axis=1))
        members, matrices, basis, cutoff = (array[left] for array in (members, matrices, basis, values[:, -1:]))
        if not len(left):
            break
    return members


def _filtered(stacks: Stacks, matrices: Array, basis: Array, cutoff: Array, degree: int) -> Array:
    """Apply the polynomial that is smallest between 0 and `cutoff`, one root at a time, by shifting the diagonal."""
    shifted = matrices.copy()
    diagonal = shifted.reshape(len(shifted), -1)[:, :: shifted.shape[1] + 1]
    unshifted = diagonal.copy()
    for root in range(degree):
        diagonal[...] = unshifted - cutoff * math.cos(math.pi * (root + 0.5) / (2 * degree)) ** 2
        basis = stacks.matmul(shifted, basis)
    return basis


def jacobi(xp: Any, matrices: Array) -> tuple[Array, Array]:
    """All pairs. Small eigenvalues of a matrix that is nearly diagonal come out with full relative accuracy."""
    n_members, order, _ = matrices.shape
    A = matrices.T.copy()  # Only the upper triangle is kept up to date.
    vectors = xp.eye(order)[..., None] * xp.ones(n_members)  # as rows
    for sweep in range(_MAX_SWEEPS):
        has_rotated = False
        for p, q in combinations(range(order), 2):
            if sweep < _MIN_SWEEPS or (A[p, q] ** 2 > 2.0**-102 * abs(A[p, p] * A[q, q]) + 1e-70).any():
                _annihilate(xp, A, vectors, p, q)
                has_rotated = True
        if not has_rotated:
            break
    values = [A[p, p] for p in range(order)]
    for p, q in combinations(range(order), 2):
        if (is_swapped := values[p] < values[q]).any():
            _rotate(vectors[p], vectors[q], 1.0 - is_swapped, 1.0 * is_swapped)
            values[p], values[q] = xp.maximum(values[p], values[q]), xp.minimum(values[p], values[q])
    return xp.stack(values).T, vectors.T


def _annihilate(xp: Any, A: Array, vectors: Array, p: int, q: int) -> None:
    """Make entry (p, q) zero, by the smaller of the two angles that do."""
    off = A[p, q]
    half_gap = (A[q, q] - A[p, p]) / 2
    tangent = off / (half_gap + xp.copysign(xp.sqrt(half_gap * half_gap + off * off + 1e-200), half_gap))
    cosine = 1 / xp.sqrt(1 + tangent * tangent)
    sine = tangent * cosine
    off *= tangent
    A[p, p] -= off
    A[q, q] += off
    A[p, q] = 0
    for r in range(len(A)):
        if r not in (p, q):
            _rotate(A[min(r, p), max(r, p)], A[min(r, q), max(r, q)], cosine, sine)
    _rotate(vectors[p], vectors[q], cosine, sine)


def _rotate(first: Array, second: Array, cosine: Array, sine: Array) -> None:
    taken = sine * first
    first *= cosine
    first -= sine * second
    second *= cosine
    second += taken
