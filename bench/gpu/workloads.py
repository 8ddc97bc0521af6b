"""The workloads, their data, and their float64 answers. Data is made on the card."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

DIRECTIONS = 300  # with variances falling as 1/i, above a noise floor
PIECE = 2**26  # elements handled at a time
AXIS_VALUES = 2**27  # in the exact axes that are kept
CHECKED = 64  # matrices of a batch whose errors are measured


@dataclass(frozen=True)
class Workload:
    shape: tuple
    tiny_shape: tuple
    k: int
    target: str
    limit: str  # the rate of the card that bounds it: "copy", "tf32" or "upload"
    dtype: str = "float32"
    filled: float = 1.0  # below 1, it is given as a CSR matrix
    scores: bool = False  # whether `transform` is timed, and not `fit`

    @property
    def on_host(self):
        return self.limit == "upload"

    @property
    def nbytes(self):
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def work(self):
        """The least that a fit must do, in the limit's unit: flop or bytes."""
        return 2 * math.prod(self.shape) * min(self.shape[-2:]) if self.limit == "tf32" else self.nbytes

    def tiny(self):
        return replace(self, shape=self.tiny_shape, k=min(self.k, 5))

    def within(self, room):
        """The workload with its longest axis cut until it fits in `room` bytes."""
        shape, longest = list(self.shape), int(np.argmax(self.shape))
        shape[longest] = min(shape[longest], shape[longest] * int(room) // self.nbytes)
        return replace(self, shape=tuple(shape))


WORKLOADS = {
    "narrow": Workload((50_000_000, 32), (5000, 8), 8, "3x the best peer; 50% of copy", "copy"),
    "embeddings": Workload((5_000_000, 768), (3000, 24), 128, "2x the best peer", "tf32"),
    "cells": Workload((1_000_000, 5000), (2000, 70), 100, "3x the best peer; under 0.5 s", "tf32"),
    "genotypes": Workload((5000, 2_000_000), (40, 3000), 20, "4x a float32 Gram", "tf32", "int8"),
    "batch-tall": Workload((100_000, 256, 32), (20, 30, 6), 3, "2x the best peer", "copy"),
    "batch-wide": Workload((4096, 256, 384), (20, 10, 16), 3, "2x the best peer", "copy"),
    "large": Workload((100_000, 30_000), (900, 500), 50, "5x the best peer within tolerance", "copy"),
    "host": Workload((29_000_000, 256), (9000, 16), 32, "2x upload plus CuPy; 70% of upload", "upload"),
    "large-host": Workload((100_000, 30_000), (900, 500), 50, "50% of upload", "upload"),
    "sparse": Workload((1_000_000, 5000), (2000, 70), 100, "3x the best peer", "tf32", filled=0.07),
    "transform": Workload((5_000_000, 768), (3000, 24), 128, "as fast as the best peer", "copy", scores=True),
}


def make(xp, workload):
    d = workload.shape[-1]
    random, rank = xp.random.default_rng(0), min(DIRECTIONS, d)

    def normal(*shape):
        return random.standard_normal(shape, dtype=np.float32)

    mixing = normal(rank, d) / xp.sqrt(xp.arange(1, rank + 1, dtype=np.float32))[:, None]
    mean = 3 * normal(d)
    X = (np if workload.on_host else xp).empty(workload.shape, dtype=workload.dtype)
    rows, step = X.reshape(-1, d), max(PIECE // d, 1)
    for start in range(0, len(rows), step):
        count = min(step, len(rows) - start)
        piece = normal(count, rank) @ mixing + 0.1 * normal(count, d) + mean
        if workload.dtype == "int8":
            piece = xp.clip(xp.rint(piece / 4 + 1), 0, 2)
        if workload.filled < 1:
            piece = xp.maximum(piece - mean - NormalDist().inv_cdf(1 - workload.filled) * piece.std(axis=0), 0)
        rows[start : start + count] = piece.get() if workload.on_host else piece
    return X


def as_csr(xp, X):
    """A piece at a time, since the whole may have more values than 32 bits can count."""
    from cupyx.scipy.sparse import csr_matrix

    step = max(PIECE // X.shape[1], 1)
    pieces = [X[start : start + step] for start in range(0, len(X), step)]
    values = xp.concatenate([piece[piece != 0] for piece in pieces])
    columns = xp.concatenate([xp.nonzero(piece)[1].astype(np.int32) for piece in pieces])
    lengths = xp.concatenate([xp.zeros(1, dtype=np.int64), *((piece != 0).sum(axis=1) for piece in pieces)])
    return csr_matrix((values, columns, lengths.cumsum().astype(np.int32)), shape=X.shape)


def exact_pairs(xp, X):
    """Falling deviations and their axes, as many as are at hand, in float64 and sharing no code with gpupca."""
    n, d = X.shape[-2:]
    if X.ndim == 3:
        sample = X[:CHECKED].get().astype(np.float64)
        _, values, axes = np.linalg.svd(sample - sample.mean(axis=1, keepdims=True), full_matrices=False)
        return values / (n - 1) ** 0.5, axes
    order, count = min(n, d), min(n - 1, d, AXIS_VALUES // d)
    if order <= 20 * DIRECTIONS:
        values, vectors = xp.linalg.eigh(sum(block.T @ block for block in _centred_blocks(xp, X)))
    else:
        # Subspace iteration, wider than the signal, so that each pass gains the whole gap to the noise floor.
        product = xp.random.default_rng(1).standard_normal((order, DIRECTIONS + 20))
        for _ in range(4):
            basis = xp.linalg.qr(product)[0]
            product = sum(block.T @ (block @ basis) for block in _centred_blocks(xp, X))
        values, turn = xp.linalg.eigh(basis.T @ product)
        vectors, count = basis @ turn, min(count, DIRECTIONS)
    values, rows = values[-count:].get() ** 0.5, vectors[:, -count:].T.copy()
    axes = rows.get() if n >= d else np.hstack([(rows @ block.T).get() for block in _centred_blocks(xp, X)])
    return values[::-1] / (n - 1) ** 0.5, (axes if n >= d else axes / values[:, None])[::-1]


def errors(variances, axes, deviations, exact_axes):
    """The worst error of a deviation, and of an axis, each as a share of that component's deviation.

    As in the promise, an axis's lean towards another counts in proportion to the gap between their deviations.
    """
    if variances.ndim > 1:
        variances, axes = variances[:CHECKED], axes[:CHECKED]
    falling = np.argsort(-variances, axis=-1)
    found = np.sqrt(np.take_along_axis(variances, falling, axis=-1), dtype=np.float64)
    axes = np.take_along_axis(axes, falling[..., None], axis=-2).astype(np.float64)
    own, cosines = deviations[..., : found.shape[-1]], axes @ exact_axes.mT
    gaps = np.minimum(abs(deviations[..., None, :] / own[..., None] - 1), 1)
    leans = np.hypot(np.linalg.norm(cosines * gaps, axis=-1), np.linalg.norm(axes - cosines @ exact_axes, axis=-1))
    stretch = abs(np.linalg.norm(axes, axis=-1) - 1)
    return float(abs(found / own - 1).max()), float(np.maximum(leans, stretch).max())


def _centred_blocks(xp, X):
    """Float64 pieces along the longer axis, turned to be tall."""
    tall = X.shape[0] >= X.shape[1]
    long = X if tall else X.T
    step = PIECE // long.shape[1]

    def blocks():
        return (xp.asarray(long[at : at + step]).astype(np.float64) for at in range(0, len(long), step))

    if not tall:
        return (block - block.mean(axis=1, keepdims=True) for block in blocks())
    mean = sum(xp.ones(len(block)) @ block for block in blocks()) / len(X)
    return (block - mean for block in blocks())
