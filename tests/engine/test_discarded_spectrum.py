"""A model holds the variances that it leaves out, wherever the limit for Q needs them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import PCA


def rows(n, d):
    return np.random.default_rng(0).standard_normal((n, d)) * np.linspace(3, 1, d)


def assert_holds_the_rest(pca, X):
    variances = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[: len(X) - 1] ** 2 / (len(X) - 1)
    assert_allclose(pca.model_.tail_variances, variances[pca.n_components_ :], atol=1e-10)
    assert pca.model_.effective_rows == pytest.approx(len(X))


@pytest.mark.parametrize("shape", [(60, 8), (300, 90), (40, 300), (600, 420), (2000, 70)])
@pytest.mark.parametrize("k", [3, 0.5])
@pytest.mark.parametrize("solver", ["auto", "full"])
def test_a_direct_fit(shape, k, solver):
    X = rows(*shape)
    assert_holds_the_rest(PCA(k, svd_solver=solver).fit(X), X)


def test_a_tall_fit_on_each_device(device):
    X = rows(2000, 70)
    assert_holds_the_rest(PCA(3, device=device).fit(X), X)


def test_a_partial_fit():
    X = rows(300, 90)
    assert_holds_the_rest(PCA(3).partial_fit(X[:200]).partial_fit(X[200:]), X)


def test_a_truncated_fit():
    X = rows(300, 90)
    assert_holds_the_rest(PCA(10).fit(X).keep(3), X)


@pytest.mark.parametrize("unit", [1, 1e200])
def test_uneven_weights_count_for_fewer_rows(unit):
    X, weights = rows(60, 8), unit * np.repeat([0.0, 1, 3], 20)
    pca = PCA(2).fit(X, sample_weight=weights)
    parts = PCA(2).partial_fit(X[:30], sample_weight=weights[:30]).partial_fit(X[30:], sample_weight=weights[30:])
    assert (pca.model_.effective_rows, parts.model_.effective_rows) == pytest.approx((80**2 / 200,) * 2)
