"""Limits are judged by the fraction of fresh Gaussian rows that they flag."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import gpupca
from gpupca import PCA
from gpupca.model.limits import downdated_q, training_limits
from tests.truth import data_file


def population(d, decaying=False):
    random = np.random.default_rng(0)
    factors, noise = random.standard_normal((3, d)), np.arange(1, d + 1) ** -0.5 if decaying else 0.5
    return lambda n: random.standard_normal((n, 3)) @ factors + noise * random.standard_normal((n, d))


def assert_calibrated(pca, rows):
    assert 0.001 < (pca.squared_residual(rows(4000)) > pca.control_limits(0.99).q).mean() < 0.03


@pytest.mark.parametrize("decaying", [False, True])
@pytest.mark.parametrize("k", [3, 0.95, 0.99])
@pytest.mark.parametrize(("n", "d"), [(200, 50), (1000, 200), (300, 300), (100, 500), (4000, 200)])
def test_one_new_row_in_a_hundred_is_flagged(n, d, k, decaying, tmp_path):
    rows = population(d, decaying)
    PCA(k).fit(rows(n)).save(tmp_path / "model.npz")
    assert_calibrated(gpupca.load(tmp_path / "model.npz"), rows)


def test_so_it_is_with_many_rows_and_a_count_in_the_noise():
    rows = population(200)
    assert_calibrated(PCA(160).fit(rows(4000)), rows)


FITS = {
    "scaled": lambda X: PCA(60, scale=True).fit(X),
    "not centred": lambda X: PCA(60, center=False).fit(X),
    "weighted": lambda X: PCA(60).fit(X, sample_weight=np.resize([5, 7, 10], len(X))),
    "in parts": lambda X: PCA(60).partial_fit(X[:50]).partial_fit(X[50:]),
    "weighted in parts": lambda X: PCA(60).partial_fit(X, sample_weight=np.resize([5, 7, 10], len(X))),
    "truncated": lambda X: PCA(80).fit(X).keep(60),
    "float32": lambda X: PCA(60).fit(X.astype(np.float32)),
}


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(("n", "d"), [(400, 100), (120, 300)])
def test_so_it_is_however_the_model_was_fitted(n, d, fit):
    rows = population(d)
    assert_calibrated(FITS[fit](rows(n)), rows)


def test_so_it_is_when_wide_data_keeps_every_component(device):
    rows = population(300)
    assert_calibrated(PCA(device=device).fit(rows(100)), rows)


def test_tennessee_eastman():
    """Ledoit and Wolf's nonlinear shrinkage of the spectrum, which is another way to it, gives 44.6."""
    pca = PCA(11, scale=True).fit(data_file("matrices/tep_train.npy"))
    assert pca.control_limits().q == pytest.approx(44.6, rel=0.02)


def test_with_many_rows_the_limit_is_the_textbooks():
    pca = PCA(3).fit(population(8)(50_000))
    assert pca.control_limits() == pytest.approx(pca.control_limits(corrected=False), rel=1e-3)


@pytest.mark.parametrize("k", [0, 1, 5, 11])
@pytest.mark.parametrize("eigenvalues", [np.linspace(2, 1, 12), 10.0 ** -np.arange(12) + 1e-7])
def test_the_downdate_is_a_refit(eigenvalues, k):
    z = np.random.default_rng(0).standard_normal(12) * (eigenvalues / 30) ** 0.5
    rest = np.linalg.eigh(np.diag(eigenvalues) - np.outer(z, z))[1][:, : 12 - k]
    assert_allclose(downdated_q(eigenvalues, z[None] ** 2, k), ((z @ rest) ** 2).sum(), rtol=1e-6)


def test_without_the_spectrum_few_rows_need_normal_rows():
    rows = population(150)
    pca = PCA(3, svd_solver="krylov").fit(rows(400))
    with pytest.raises(ValueError, match=r"400 rows of 150 features.*normal rows"):
        pca.control_limits()
    assert pca.control_limits(X=rows(500)).q > 0
    assert_calibrated(PCA(3, svd_solver="krylov").fit(rows(3000)), rows)


def test_very_uneven_weights_need_normal_rows():
    pca = PCA(60).fit(population(200)(100), sample_weight=np.resize([1, 1, 10], 100))
    with pytest.raises(ValueError, match=r"too uneven.*normal rows"):
        pca.control_limits()


@pytest.mark.parametrize("options", [{}, {"scale": True}, {"svd_solver": "full"}])
@pytest.mark.parametrize("constant", [np.float32(2e7), np.float32(1e20), 1.7e18 + 256])
def test_a_constant_column_changes_nothing(constant, options, device):
    X = population(12)(200).astype(np.result_type(constant))
    wider = np.c_[X, np.full(200, constant)]
    plain, pca = PCA(3, **options).fit(X), PCA(3, device=device, **options).fit(wider)
    assert_allclose(pca.control_limits(), plain.control_limits(), rtol=1e-4)
    for rows in wider, sparse.csr_array(wider):
        assert_allclose(pca.squared_residual(rows), plain.squared_residual(X), rtol=1e-3)
    assert np.linalg.matrix_rank(pca.get_precision()) == 13


@pytest.mark.parametrize(("center", "std"), [(True, 100), (False, 0)])
def test_a_large_column_within_the_span_hides_no_fault(center, std):
    rows, random = population(12), np.random.default_rng(1)
    X = np.c_[rows(2000), random.normal(2e7, std, 2000)].astype(np.float32)
    pca = PCA(4, center=center).fit(X[:1000])
    X[1000:, 7] += 5
    assert (pca.squared_residual(X[1000:]) > pca.control_limits().q).mean() > 0.9


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [3, 4, 5])
def test_a_row_outside_the_span_raises_an_alarm(k, dtype, form, device):
    free = np.random.default_rng(0).standard_normal((200, 3))
    X = np.c_[free, free[:, 0] + free[:, 1], np.full(200, 7)].astype(dtype)
    pca, outside = PCA(k, device=device).fit(X), X[:2] + np.array([[1, 1, 0, -1, 0], [0, 0, 0, 0, 2]], dtype)
    assert_allclose(pca.squared_residual(form(outside)), [3, 4], rtol=1e-4)
    assert_allclose(pca.q_contributions(form(outside)), [[1, 1, 0, 1, 0], [0, 0, 0, 0, 4]], atol=1e-4)
    assert pca.squared_residual(form(X)).max() <= pca.control_limits().q < 1e-9


@pytest.mark.parametrize("center", [True, False])
def test_training_rows_have_their_own_t2_limit(center):
    flagged = []
    for X in np.random.default_rng(0).standard_normal((400, 8, 3)):
        pca = PCA(center=center).fit(X)
        flagged.append(pca.hotelling_t2(X) > training_limits(pca.model_, 0.9).t2)
    assert np.mean(flagged) == pytest.approx(0.1, abs=0.015)


def test_training_rows_that_each_have_a_component_raise_no_alarm():
    X = population(30)(10)
    pca = PCA().fit(X)
    t2, q = training_limits(pca.model_, 0.99)
    assert pca.hotelling_t2(X).max() < t2 and pca.squared_residual(X).max() < q
