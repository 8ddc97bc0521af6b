"""Nanosecond times are centred exactly, though float64 holds them only to the nearest 256."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpupca
from gpupca import PCA, IncrementalPCA
from tests.estimators.reference import SOLVERS, close

START = np.array([1_700_000_000_000_000_123, 1_700_000_555_000_000_077, -1_700_000_000_000_000_031])
TIMES = START + np.random.default_rng(0).integers(0, [5_000_000, 900_000, 60_000], (61, 3))
# In Python's integers, which are exact. Only the last division rounds.
CENTRED = ((len(TIMES) * TIMES.astype(object) - TIMES.astype(object).sum(axis=0)) / len(TIMES)).astype(float)


def in_chunks(pca):
    for chunk in np.array_split(TIMES, 5):
        pca = pickle.loads(pickle.dumps(pca.partial_fit(chunk)))
    return pca


FITS = {
    "fit": lambda pca: pca.fit(TIMES),
    "stream": lambda pca: pca.fit(iter(np.array_split(TIMES, 5))),
    "one partial_fit": lambda pca: pca.partial_fit(TIMES),
    "partial_fit": in_chunks,
    "incremental": lambda pca: IncrementalPCA(3, svd_solver=pca.svd_solver, device=pca.device).fit(TIMES),
}


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
@pytest.mark.parametrize("fit", FITS)
def test_scores_are_centred_exactly(fit, solver, device, tmp_path):
    pca = FITS[fit](PCA(3, svd_solver=solver, device=device))
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(CENTRED.T))[::-1], rtol=1e-8)
    pca.save(tmp_path / "model.npz")
    expected = CENTRED @ pca.components_.T
    for fitted in pca, gpupca.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(pca)):
        close(fitted.transform(TIMES), expected, 1e-12)
        close(fitted.transform(TIMES[7:8]), expected[7:8], 1e-12)
        close(fitted.transform(iter([TIMES])), expected, 1e-12)


def test_so_are_those_of_fit_transform_and_of_fewer_components(device):
    pca = PCA(device=device)
    close(pca.fit_transform(TIMES), CENTRED @ pca.components_.T, 1e-12)
    close(pca.keep(1).transform(TIMES), CENTRED @ pca.components_[:1].T, 1e-12)
    assert_allclose(pca.hotelling_t2(TIMES).sum(), 3 * (len(TIMES) - 1), rtol=1e-8)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("fit", ["fit", "partial_fit"])
def test_a_spread_finer_than_float64_holds_is_not_null(fit, scale):
    counts = np.random.default_rng(0).integers(0, [900, 60, 9], (61, 3))
    pca = getattr(PCA(whiten=True, scale=scale), fit)(START + counts)
    assert_allclose(np.cov(pca.transform(START + counts).T), np.eye(3), atol=1e-8)
