"""Benchmark inputs, and their exact answers from plain float64 NumPy."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, eigsh

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def made_up_blocks(n, d, dtype, seed=0):
    """Variances that fall as 1/i over up to 300 random directions, a noise floor, and means of a few deviations."""
    random, rank = np.random.default_rng(seed), min(300, n, d)
    directions = random.standard_normal((rank, d), np.float32)
    directions = np.linalg.qr(directions.T)[0].T if d < 50_000 else directions / np.float32(d**0.5)
    directions *= (np.arange(1, rank + 1) ** -0.5 * d**0.5)[:, None].astype(np.float32)
    means, step = random.uniform(-8, 8, d).astype(np.float32), max(2**23 // d, 1)
    for start in range(0, n, step):
        rows = min(step, n - start)
        noise = (random.random((rows, d), np.float32) - 0.5) * 0.7
        yield (random.standard_normal((rows, rank), np.float32) @ directions + noise + means).astype(dtype)


def made_up(n, d, dtype=np.float32, seed=0):
    X, done = np.empty((n, d), dtype), 0
    for block in made_up_blocks(n, d, dtype, seed):
        X[done : done + len(block)] = block
        done += len(block)
    return X


def made_up_counts(n, d, filled, seed=0):
    """Log counts like single-cell data: 100 kinds of row, of falling frequency, each with its own column rates."""
    random = np.random.default_rng(seed)
    rates = random.lognormal(0, 1, d) * random.lognormal(0, 0.7, (100, d))
    rates *= 1.25 * filled / rates.mean()
    frequencies = 1 / np.arange(1, 101)
    kinds, step = random.choice(100, n, p=frequencies / frequencies.sum()), max(2**23 // d, 1)
    blocks = (random.poisson(rates[kinds[start : start + step]]) for start in range(0, n, step))
    return sp.vstack([sp.csr_array(np.log1p(block, dtype=np.float32)) for block in blocks], format="csr")


def fashion():
    if not FASHION.exists():
        pytest.skip("Fashion-MNIST is not installed: apt-get install dataset-fashion-mnist")
    files = (FASHION / f"{part}-images-idx3-ubyte.gz" for part in ("train", "t10k"))
    return np.concatenate([np.frombuffer(gzip.decompress(f.read_bytes()), np.uint8, offset=16) for f in files]).reshape(
        -1, 784
    )


def genomes():
    folder = os.environ.get("GPUPCA_TEST_DATA") or pytest.skip("GPUPCA_TEST_DATA is not set")
    return np.load(Path(folder) / "matrices/kg1_genotypes.npz")["X"]


def exact_pairs(X, count):
    """The leading deviations, and their axes as rows."""
    X = X.astype(np.float64) if sp.issparse(X) else X  # SciPy's mean would add in float32.
    (n, d), mean = X.shape, np.asarray(X.mean(axis=0, dtype=np.float64)).ravel()
    if sp.issparse(X):
        scatter = LinearOperator((d, d), lambda v: X.T @ (X @ v - mean @ v), dtype=np.float64)
        values, vectors = eigsh(scatter, count, tol=1e-10, v0=np.ones(d))
    elif n >= d:
        blocks = (X[start : start + 8192] - mean for start in range(0, n, 8192))
        values, vectors = np.linalg.eigh(sum(block.T @ block for block in blocks))
    else:
        spans = [slice(start, start + 8192) for start in range(0, d, 8192)]
        values, left = np.linalg.eigh(sum(block @ block.T for block in (X[:, s] - mean[s] for s in spans)))
        values, left = values[-count:], left[:, -count:]
        vectors = np.vstack([(X[:, s] - mean[s]).T @ left for s in spans]) / np.sqrt(values)
    return np.sqrt(abs(values[::-1][:count]) / (n - 1)), vectors[:, ::-1][:, :count].T


def promise_error(variances, axes, exact):
    """The worst relative error of a deviation or an axis, in the terms of the accuracy promise.

    Mixing with axes beyond those in `exact` is counted as if they had the last one's deviation, which flatters.
    """
    deviations, directions = exact
    found, axes = np.sqrt(abs(np.asarray(variances, float))), np.asarray(axes, float)
    own, cosines = deviations[: len(found)], axes @ directions.T
    gaps = np.minimum(abs(deviations - own[:, None]), own[:, None])
    outside = np.linalg.norm(axes - cosines @ directions, axis=1) * gaps[:, -1]
    mixing = np.hypot(np.linalg.norm(cosines * gaps, axis=1), outside)
    return float((np.maximum(abs(found - own), mixing) / own).max())
