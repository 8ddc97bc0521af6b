"""Leading eigenpairs of a stack of symmetric matrices, each of trace 1, with what each pair misses by."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import Array
from gpupca.backends.stacks import Stacks
from gpupca.batched import jacobi

_DEGREE = 6  # of the polynomial between two orthonormalisations


class Pairs(NamedTuple):
    values: Array  # (members, count), falling
    vectors: Array  # (members, order, count)
    residuals: Array  # (members, count); infinite if the vectors are not orthonormal


def leading(stacks: Stacks, matrices: Array, count: int, tol: float, seed: int) -> Pairs:
    order = matrices.shape[1]
    block = count + max(4, count // 2)
    if order < 3 * block:
        return _direct(stacks, matrices, count)
    xp, members = stacks.xp, len(matrices)
    found = Pairs(xp.empty((members, count)), xp.empty((members, order, count)), xp.empty((members, count)))
    start = xp.asarray(np.random.default_rng(seed).standard_normal((order, block)))
    waiting = _iterate(stacks, matrices, xp.broadcast_to(start, (members, order, block)), tol, found)
    if len(waiting):  # A flat spectrum: the direct solver is cheaper.
        _store(found, waiting, _direct(stacks, matrices[waiting], count))
    return found


def are_orthonormal(xp: Any, vectors: Array) -> Array:
    """For each member. A GPU's solver can fail without a word, leaving zeros or NaN."""
    return abs((vectors.sum(axis=2, keepdims=True) * vectors).sum(axis=1) - 1).max(axis=1) < 1e-9


def _direct(stacks: Stacks, matrices: Array, count: int) -> Pairs:
    tiny = matrices.shape[1] <= jacobi.LARGEST_ORDER
    values, vectors = jacobi.eigh(stacks.xp, matrices) if tiny else stacks.eigh(matrices)
    return _measured(stacks, matrices, values[:, :count], vectors[..., :count])


def _measured(stacks: Stacks, matrices: Array, values: Array, vectors: Array) -> Pairs:
    xp = stacks.xp
    misses = stacks.matmul(matrices, vectors)
    misses -= vectors * values[:, None]
    return Pairs(
        values, vectors, xp.where(are_orthonormal(xp, vectors)[:, None], stacks.squares(misses) ** 0.5, np.inf)
    )


def _store(found: Pairs, members: Array, pairs: Pairs) -> None:
    for whole, part in zip(found, pairs, strict=True):
        whole[members] = part


def _iterate(stacks: Stacks, matrices: Array, basis: Array, tol: float, found: Pairs) -> Array:
    """Chebyshev subspace iteration. Each member leaves once it has converged; those that never do are returned."""
    xp, (members, order, block), count = stacks.xp, basis.shape, found.values.shape[1]
    waiting, edge = xp.arange(members), xp.zeros((members, 1))
    unchecked = 2 if tol >= 1e-6 else 3  # rounds that are seldom enough, and so not worth a check
    for done in range(unchecked + min(order // block, 16)):
        basis = stacks.orthonormalise(_filtered(stacks, matrices, basis, edge, _DEGREE if done else 3))
        if done < unchecked:
            last = basis[..., -1:]
            edge = stacks.matmul(last.mT, stacks.matmul(matrices, last))[:, 0]
            continue
        values, turn = stacks.eigh(stacks.matmul(basis.mT, stacks.matmul(matrices, basis)))
        basis = stacks.matmul(basis, turn)
        pairs = _measured(stacks, matrices, values[:, :count], basis[..., :count])
        _store(found, waiting, pairs)
        # Far below `tol`, so that no larger eigenvalue can be hiding behind a small overlap with the basis.
        left = xp.flatnonzero(~(pairs.residuals <= tol / 100 * pairs.values + 2.0**-49).all(axis=1))
        waiting, matrices, basis, edge = waiting[left], matrices[left], basis[left], values[left, -1:]
        if not len(left):
            break
    return waiting


def _filtered(stacks: Stacks, matrices: Array, basis: Array, edge: Array, degree: int) -> Array:
    """Apply the polynomial that is smallest between 0 and `edge`, one root at a time, by shifting the diagonal."""
    shifted = matrices.copy()
    diagonal = shifted.reshape(len(shifted), -1)[:, :: shifted.shape[1] + 1]
    before = diagonal.copy()
    for root in range(degree):
        diagonal[...] = before - edge * math.cos(math.pi * (root + 0.5) / (2 * degree)) ** 2
        basis = stacks.matmul(shifted, basis)
    return basis
