"""Independent answers: matrices with a known spectrum, and the accuracy promise checked against a float64 SVD."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest


def known(n, deviations, d, seed=0):
    """An n x d matrix with mean 0 and exactly these principal deviations."""
    random, rank = np.random.default_rng(seed), len(deviations)
    gaussian = random.standard_normal((n, rank))
    left = np.linalg.qr(gaussian - gaussian.mean(axis=0))[0]
    right = np.linalg.qr(random.standard_normal((d, rank)))[0]
    return np.sqrt(n - 1) * (left * np.asarray(deviations, float)) @ right.T


def data_file(name):
    folder = os.environ.get("GPUPCA_TEST_DATA")
    if not folder:
        pytest.skip("GPUPCA_TEST_DATA is not set")
    return Path(folder) / name


def peak_of(call):
    """Its result, and the most bytes that Python and NumPy held for it at once."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def is_narrow(dtype):
    return dtype.itemsize <= (2 if dtype.kind in "biu" else 4)


def prepared(X, center=True, scale=False, weights=None):
    """The exactly prepared matrix, whose singular values are deviations, and each column's root mean square."""
    X = (X.toarray() if hasattr(X, "toarray") else np.asarray(X)).astype(np.longdouble)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights, float)
    count, centred = weights.sum(), X - X[np.argmax(weights)]
    centred -= weights @ centred / count
    divisors = np.ones(X.shape[1]) if isinstance(scale, bool) else np.asarray(scale)
    if scale is True:
        divisors = np.sqrt(weights @ centred**2 / (count - 1))
        divisors[divisors == 0] = np.inf
    matrix = (centred if center else X) / divisors * np.sqrt(weights / (count - center))[:, None]
    return matrix.astype(float), (np.sqrt(weights @ X**2 / count) / divisors).astype(float)


def promise_used(axes, variances, X, tol=None, **preparation):
    """The largest share of its allowance that any component uses: at most 1 if the promise is kept."""
    dtype = np.dtype(X.dtype)
    tol = tol or (1e-4 if is_narrow(dtype) else 1e-8)
    matrix, sizes = prepared(X, **preparation)
    _, exact, vectors = np.linalg.svd(matrix, full_matrices=False)
    axes, found = np.asarray(axes, float), np.sqrt(np.asarray(variances, float))
    weights = preparation.get("weights")
    k, n, d = len(axes), len(matrix) if weights is None else np.sum(weights), matrix.shape[1]
    exact = np.append(exact, np.zeros(max(k - len(exact), 0)))
    own, allowed = exact[:k], tol * exact[:k] + 1e-12 * exact[0] + 1e-300
    eps = np.finfo(np.float32 if dtype.kind not in "biu" and is_narrow(dtype) else float).eps
    level = np.full(k, 1e-12 * exact[0])
    rounding = eps * (1 + np.sqrt(d / n)) * np.sqrt(vectors[:k] ** 2 @ sizes**2)
    level[: len(rounding)] = np.maximum(level[: len(rounding)], rounding)
    held = ~((own <= 1.01 * level) & (found <= 1.01 * level))  # the components that are not null

    cosines = axes @ vectors.T
    outside = np.linalg.norm(axes - cosines @ vectors, axis=1)
    gaps = np.minimum(abs(exact[: len(vectors)] - own[:, None]), own[:, None])
    mixing = np.hypot(np.linalg.norm(cosines * gaps, axis=1), outside * own)
    shares = np.maximum(abs(found - own), mixing) / allowed
    return max(shares[held].max(initial=0), abs(axes @ axes.T - np.eye(k)).max() / tol)


def assert_promise(pca, X, tol=None, **preparation):
    assert promise_used(pca.components_, pca.explained_variance_, X, tol, **preparation) <= 1, pca.report_
    if pca.explained_variance_[-1]:
        total = (prepared(X, **preparation)[0] ** 2).sum()
        ratios = np.asarray(pca.explained_variance_, float) / total
        np.testing.assert_allclose(
            pca.explained_variance_ratio_, ratios, tol or (1e-4 if is_narrow(np.dtype(X.dtype)) else 1e-8)
        )
