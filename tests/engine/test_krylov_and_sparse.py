import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from gpupca import PCA
from gpupca.backends.cpu import Cpu
from tests.truth import assert_promise, known

SPECTRA = {
    "more copies than a block has vectors": [5] * 45 + [2] * 10 + [1] * 60,
    "nearly flat": np.linspace(1, 0.99, 200),
    "rank below k": [3, 2, 1],
    "steep": np.logspace(0, -13, 60),
    "one giant": [1e7, *np.linspace(2, 1, 80)],
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(700, 500), (500, 700)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_hard_spectra(device, spectrum, shape, dtype):
    X = known(shape[0], SPECTRA[spectrum], shape[1]).astype(dtype)
    pca = PCA(50, svd_solver="krylov", memory="13MB", device=device).fit(X)  # too little for QR to step in
    assert pca.report_.solver == "krylov"
    assert_promise(pca, X)


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_the_basis_grows_until_a_fraction_is_reached(device, share):
    variances = 1 / np.arange(1, 301)
    pca = PCA(share, svd_solver="krylov", device=device).fit(known(900, np.sqrt(variances), 600))
    assert pca.n_components_ == np.searchsorted(np.cumsum(variances), share * variances.sum()) + 1


def test_a_slow_iteration_hands_over_to_a_direct_solver():
    X = np.random.default_rng(0).standard_normal((30_000, 1000), np.float32)
    decaying = X * np.arange(1, 1001, dtype=np.float32) ** -0.5
    assert PCA(3, device="cpu").fit(decaying).report_.solver == "krylov"
    report = PCA(3, device="cpu").fit(X).report_
    assert report.solver == "covariance_eigh" and report.passes < 8


def test_a_few_pairs_of_a_large_covariance_are_found_by_iteration(monkeypatch):
    monkeypatch.setattr(Cpu, "eigh", None)
    deviations = np.arange(1, 101) ** -0.5
    pca = PCA(5, svd_solver="covariance_eigh", device="cpu").fit(known(200, deviations, 2500))
    assert_allclose(pca.explained_variance_, deviations[:5] ** 2, rtol=1e-8)


def counts(n, d):
    return np.random.default_rng(0).poisson(0.2, (n, d)) * np.linspace(1, 300, d).astype(int)


@pytest.mark.parametrize("solver", ["auto", "krylov"])
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("shape", [(900, 60), (60, 900)])
def test_centre_and_scale_without_densifying(device, solver, center, scale, shape):
    X = counts(*shape)
    pca = PCA(5, center=center, scale=scale, svd_solver=solver, device=device).fit(sp.csr_array(X))
    assert_promise(pca, X, center=center, scale=scale)
    assert_allclose(pca.transform(sp.csc_array(X)), pca.transform(X), atol=1e-8)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("kind", [sp.coo_array, sp.coo_matrix])
def test_every_sparse_format(device, form, kind):
    X = counts(50, 20)
    assert_promise(PCA(5, device=device).fit(kind(X).asformat(form)), X)


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram", "krylov"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_unsorted_and_duplicate_entries_are_left_alone(device, solver, dtype):
    random = np.random.default_rng(0)
    values, columns = random.integers(1, 9, 3000).astype(dtype), random.integers(0, 40, 3000).astype(np.int32)
    X = sp.csr_array((values.copy(), columns.copy(), np.arange(0, 3001, 10, dtype=np.int32)), shape=(300, 40))
    pca = PCA(5, svd_solver=solver, device=device)
    scores = pca.fit_transform(X)
    assert np.array_equal(X.data, values) and np.array_equal(X.indices, columns)
    assert_promise(pca, X.toarray())
    assert_allclose(scores, pca.transform(X.toarray()), atol=1e-3)


def test_an_empty_sparse_matrix(device):
    assert not PCA(2, svd_solver="krylov", device=device).fit(sp.csr_array((50, 40))).explained_variance_.any()
