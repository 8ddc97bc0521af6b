"""Pickles from each release still load. All hold PCA(2) of the Hald table, or of its first eight rows."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import PCA
from gpupca.datasets import hald

FOLDERS = sorted((Path(__file__).parents[1] / "models").glob("pickles-*"))
VARIANCES = [517.7969, 67.4964]


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def released(request):
    return lambda name: pickle.loads((request.param / f"{name}.pkl").read_bytes())


def test_a_fitted_estimator(released):
    pca = released("fitted")
    assert_allclose(pca.explained_variance_, VARIANCES, rtol=1e-6)
    assert_allclose(pca.transform(hald()).var(axis=0, ddof=1), VARIANCES, rtol=1e-6)


@pytest.mark.parametrize("released", FOLDERS[:1], indirect=True)
def test_the_first_release_keeps_its_limit_with_a_warning(released):
    with pytest.warns(UserWarning, match="normal rows"):
        limits = released("fitted").control_limits()
    assert_allclose(limits, PCA(2).fit(hald()).control_limits(corrected=False), rtol=1e-6)


@pytest.mark.parametrize("released", FOLDERS[1:], indirect=True)
def test_later_releases_keep_their_corrected_limit(released):
    assert_allclose(released("fitted").control_limits(), PCA(2).fit(hald()).control_limits(), rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["summary", "summary-float32", "incremental", "rows", "spooled-rows", "spooled-sparse-rows"]
)
def test_a_partial_fit_goes_on(released, name):
    pca = released(name).set_params(memory=None).partial_fit(hald()[8:])
    assert_allclose(pca.explained_variance_, VARIANCES, rtol=1e-6)
    assert_allclose(pca.mean_, hald().mean(axis=0), rtol=1e-6)


def test_a_batch(released):
    scores = released("batch").transform(np.stack([hald(), 2 * hald()[::-1]]))
    assert_allclose(scores.var(axis=1, ddof=1), np.outer([1, 4], VARIANCES), rtol=1e-6)
