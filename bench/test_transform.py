"""Using a fitted model."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn import decomposition

import gpupca
from bench.conftest import OURS
from bench.data import made_up

CLASSES = {OURS: gpupca.PCA, "scikit-learn": decomposition.PCA}


@pytest.fixture(scope="module")
def X():
    return made_up(1_000_000, 256)


def off_by(exact):
    return lambda result: float((abs(result[: len(exact)] - exact).max(axis=0) / abs(exact).max(axis=0)).max())


@pytest.mark.parametrize("contender", CLASSES)
def test_transform(race, X, contender):
    pca = CLASSES[contender](32).fit(X[:50_000])
    exact = (X[:1000].astype(float) - pca.mean_) @ pca.components_.T
    race("transform, 1M x 256 -> 32", contender, lambda: pca.transform(X), off_by(exact))


@pytest.mark.parametrize("contender", CLASSES)
def test_inverse_transform(race, X, contender):
    pca = CLASSES[contender](32).fit(X[:50_000])
    scores = pca.transform(X)
    exact = scores[:1000].astype(float) @ pca.components_ + pca.mean_
    race("inverse_transform, 1M x 32 -> 256", contender, lambda: pca.inverse_transform(scores), off_by(exact))


@pytest.mark.parametrize("contender", CLASSES)
def test_one_row(race, contender):
    X = made_up(150, 4, np.float64)
    pca, row = CLASSES[contender](2).fit(X), X[:1]
    race("transform of one row", contender, lambda: pca.transform(row), off_by((row - pca.mean_) @ pca.components_.T))


@pytest.mark.parametrize("contender", CLASSES)
def test_score_samples(race, contender):
    X = made_up(20_000, 1000)
    pca = CLASSES[contender](20).fit(X)
    exact = multivariate_normal(pca.mean_, pca.get_covariance().astype(float)).logpdf(X[:1000])
    race("score_samples, 20k x 1,000", contender, lambda: pca.score_samples(X), off_by(exact))
