"""Batches of awkward members, and the check of each against a float64 SVD and against its own PCA."""

import numpy as np

from gpupca import PCA
from tests.truth import is_narrow, known, prepared, promise_used

KINDS = ["plain", "flat", "steep", "low rank", "constant", "dead column", "far", "repeated rows", "tiny", "huge"]
ARRAYS = ["explained_variance_", "explained_variance_ratio_", "singular_values_"]


def member(kind, n, d, random):
    rank, seed = max(min(n - 1, d), 1), random.integers(2**31)
    deviations = {
        "flat": np.linspace(1, 0.9, rank),
        "steep": np.logspace(0, -random.uniform(3, 11), rank),
        "low rank": 0.7 ** np.arange(max(rank // 2, 1)),
    }.get(kind, np.arange(1, rank + 1) ** -0.7)
    X = known(n, deviations, d, seed) + random.standard_normal(d) * (1e4 if kind == "far" else random.integers(2))
    if kind == "constant":
        X[:] = X[0]
    elif kind == "dead column":
        X[:, random.integers(d)] = 0.1
    elif kind == "repeated rows":
        X = X[np.arange(n) % max(n // 3, 2)]
    return X * {"tiny": 1e-15, "huge": 1e15}.get(kind, 1)


def batch(kinds, n, d, dtype="f8", seed=0):
    random = np.random.default_rng(seed)
    return np.stack([member(kind, n, d, random) for kind in kinds]).astype(dtype)


def host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def assert_each_is_its_own_pca(pca, members, weights=None):
    options = {name: value for name, value in pca.get_params().items() if name not in ("device", "memory")}
    for at, X in enumerate(members):
        w = None if weights is None else np.asarray(weights[at], float)
        own = PCA(**options, device="cpu").fit(X, sample_weight=w)
        k, axes, variances = own.n_components_, host(pca.components_)[at], host(pca.explained_variance_)[at]
        assert host(pca.n_components_)[at] == k
        assert not axes[k:].any() and not variances[k:].any()
        if pca.missing == "raise":
            preparation = {"center": pca.center, "scale": pca.scale, "weights": w}
            assert promise_used(axes[:k], variances[:k], X, pca.tol, **preparation) <= 1, at
            if variances[k - 1]:
                total = (prepared(X, **preparation)[0] ** 2).sum()
                np.testing.assert_allclose(host(pca.explained_variance_ratio_)[at], variances / total, rtol=1e-5)
        _assert_same(pca, at, own, pca.tol or (1e-4 if is_narrow(X.dtype) else 1e-8))


def _assert_same(pca, at, own, tol):
    k, deviations = own.n_components_, np.sqrt(own.explained_variance_.astype(float))
    found = np.sqrt(host(pca.explained_variance_)[at, :k].astype(float))
    allowed = 2 * (tol * deviations + 1e-12 * deviations[0])
    assert (abs(found - deviations) <= allowed).all(), at
    np.testing.assert_allclose(host(pca.singular_values_)[at, :k], found * (own.n_samples_ - own.center) ** 0.5, 1e-6)
    np.testing.assert_allclose(host(pca.n_samples_)[at], own.n_samples_, rtol=1e-12)
    assert (abs(host(pca.mean_)[at] - own.mean_) <= 2 * tol * own.model_.feature_std + 1e-7 * abs(own.mean_)).all()
    if own.scale_ is not None:
        np.testing.assert_allclose(host(pca.scale_)[at], own.scale_, rtol=2 * tol)
    noise = abs(host(pca.noise_variance_)[at] - own.noise_variance_)
    assert noise <= 2 * tol * own.model_.total_variance
    # An axis is fixed only as far as its deviation stands apart, and a null axis only as far as all the others are.
    spectrum = np.append(deviations, np.sqrt(own.model_.tail_norms[2]))
    gaps = np.minimum(np.append(np.inf, -np.diff(deviations)), -np.diff(spectrum))
    live = deviations > 0
    slack = np.where(live, 2 * allowed / np.maximum(gaps, 1e-200), 0)
    slack[~live] = 100 * slack.max() + 1e-9
    largest = np.sort(abs(own.components_), axis=1)[:, ::-1]
    tied = (largest[:, 0] - largest[:, 1] < 4 * slack) & (own.n_features_in_ > 2) if largest.shape[1] > 1 else ~live
    distances = np.linalg.norm(host(pca.components_)[at, :k] - own.components_, axis=1)
    assert ((distances <= slack + 1e-7) | tied).all(), at
