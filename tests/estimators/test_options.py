"""Every option, on every solver, source and device, against the textbook's formulas."""

import numpy as np
import pytest
from scipy import sparse

from gpupca import PCA, IncrementalPCA
from tests.estimators.reference import SOLVERS, Reference, close, forms
from tests.truth import assert_promise, data_file, known

B = known(2000, [3, 2, 1], 3)
OPTIONS = {
    "plain": {},
    "uncentred": {"center": False},
    "scaled": {"scale": True},
    "divisors": {"scale": np.linspace(0.5, 4, 7), "center": False},
    "whitened": {"whiten": True, "whiten_epsilon": 0.3},
    "zca": {"whiten": "zca", "scale": True},
    "weighted": {"weights": True},
    "drop": {"missing": "drop", "weights": True},
    "mean": {"missing": "mean", "scale": True, "weights": True, "whiten": True},
}


def table(rows, seed, dtype, has_nan):
    random = np.random.default_rng(seed)
    X = (known(rows, [9, 5, 3, 1.5, 1, 0.7, 0.5], 7, seed) + np.arange(7)).astype(dtype)
    if has_nan:
        X[random.random(X.shape) < 0.04] = np.nan
    return X


def case(name, dtype):
    options = dict(OPTIONS[name])
    weights = np.random.default_rng(2).integers(0, 4, 60) if options.pop("weights", False) else None
    X, new = (table(rows, rows, dtype, "missing" in options) for rows in (60, 25))
    return options, weights, X, new, Reference(X, 3, weights, **options)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", OPTIONS)
def test_fit_of_every_source(name, solver, device, tmp_path):
    options, weights, X, _, truth = case(name, np.float64)
    for form, make in forms(X, tmp_path, device).items():
        pca = PCA(3, svd_solver=solver, device=device, **options)
        close(pca.fit_transform(make(), sample_weight=weights), truth.transform(X), 1e-7, form)
        close(pca.components_, truth.components, 1e-7, form)
        close(pca.explained_variance_ratio_, truth.variances / truth.spectrum.sum(), 1e-8, form)
        close(pca.loadings_, truth.components.T * truth.variances**0.5, 1e-7, form)
        close(pca.mean_, truth.mean, 1e-12, form)
        close(np.ones(7) if pca.scale_ is None else pca.scale_, truth.scale, 1e-12, form)
        close(pca.model_.tail_norms, [np.linalg.norm(truth.rest, power) for power in (1, 2, 3)], 1e-5, form)
        assert (pca.n_samples_, pca.noise_variance_) == (truth.n, pytest.approx(truth.noise))


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("dtype, tol", [(np.float32, 1e-4), (np.float64, 1e-8)])
@pytest.mark.parametrize("name", OPTIONS)
def test_new_rows_of_every_source(name, dtype, tol, device, tmp_path):
    options, weights, X, new, truth = case(name, dtype)
    pca = PCA(3, device=device, **options).fit(X, sample_weight=weights)
    expected = {
        "transform": truth.transform(new),
        "hotelling_t2": truth.t2(new),
        "squared_residual": (truth.residual(new) ** 2).sum(axis=1),
        "t2_contributions": truth.t2_parts(new),
        "q_contributions": truth.residual(new) ** 2,
        "score_samples": truth.log_likelihood(new),
    }
    for form, make in forms(new, tmp_path, device).items():
        for method, answer in expected.items():
            found = getattr(pca, method)(make())
            close(found, answer, tol, f"{method} of {form}")
            assert found.dtype == dtype
            assert isinstance(found, np.ndarray) != form.startswith("cupy")
        assert pca.score(make()) == pytest.approx(np.nanmean(expected["score_samples"]), rel=tol)
    close(pca.inverse_transform(pca.transform(new)), truth.reconstruction(new), tol)
    close(pca.get_covariance(), truth.covariance(), tol)
    close(pca.get_precision(), np.linalg.inv(truth.covariance()), tol)
    close(pca.get_whitening_matrix(), truth.whitening / truth.scale, tol)


@pytest.mark.parametrize("kind", [PCA, IncrementalPCA])
@pytest.mark.parametrize("name", OPTIONS)
def test_partial_fit(name, kind, device):
    options, weights, X, new, truth = case(name, np.float64)
    pca = kind(3, device=device, **options)
    for rows in (slice(0, 1), slice(1, 1), slice(1, 20), slice(20, 60)):
        pca.partial_fit(X[rows], sample_weight=None if weights is None else weights[rows])
    close(pca.transform(new), truth.transform(new), 1e-7)
    assert pca.n_samples_ == truth.n


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("scale", [True, False])
def test_sparse_counts_are_centred_and_scaled(center, scale, solver, device):
    counts = np.random.default_rng(0).poisson(0.3, (200, 300)) * np.arange(1.0, 301)
    pca = PCA(4, center=center, scale=scale, svd_solver=solver, device=device).fit(sparse.csr_array(counts))
    assert_promise(pca, counts, center=center, scale=scale)


@pytest.mark.parametrize("solver", SOLVERS)
class TestHardCases:
    @pytest.mark.parametrize("factor", [1e18, 1e-9, 1e30, 1e-30])
    def test_whitening_at_the_ends_of_float32(self, factor, solver, device):
        X = (B[:400] * factor).astype(np.float32)
        pca = PCA(whiten=True, svd_solver=solver, device=device)
        close(pca.fit_transform(X).std(axis=0, ddof=1), np.ones(3), 1e-4)
        close(pca.explained_variance_, Reference(X, 3).variances, 1e-4)
        close(pca.keep(2).squared_residual(X), (Reference(X, 2).residual(X) ** 2).sum(axis=1), 1e-4)

    def test_whitened_nulls_are_zero(self, solver, device):
        X = known(300, [3, 2, 1], 8)
        pca = PCA(whiten=True, svd_solver=solver, device=device).fit(X)
        assert not pca.transform(X + 1e-6)[:, 3:].any()
        close(pca.hotelling_t2(X + 1e-6), Reference(X, 3).t2(X + 1e-6), 1e-8)
        close(pca.inverse_transform(pca.transform(X)), X, 1e-8)
        close(pca.get_precision(), np.linalg.pinv(np.cov(X.T), 1e-10), 1e-8)

    @pytest.mark.parametrize("whiten", [True, "zca"])
    def test_whitening_changes_only_the_scores(self, whiten, solver, device):
        X = known(300, [3, 2, 1], 3)
        plain, white = (PCA(2, whiten=each, svd_solver=solver, device=device).fit(X) for each in (False, whiten))
        assert white.get_covariance().trace() == pytest.approx(14)
        assert white.score(X) == pytest.approx(plain.score(X))
        close(white.inverse_transform(white.transform(X)), plain.inverse_transform(plain.transform(X)), 1e-12)

    @pytest.mark.parametrize("whiten", [False, True])
    def test_fit_transform_is_fit_then_transform(self, whiten, solver, device):
        X = known(120, np.linspace(1, 0.5, 60), 120).astype(np.float32)
        pca = PCA(5, whiten=whiten, svd_solver=solver, device=device)
        np.testing.assert_array_equal(pca.fit_transform(X), pca.fit(X).transform(X))

    def test_a_column_with_no_values_has_no_weight(self, solver, device):
        X = np.insert(B[:100], 1, np.nan, axis=1)
        pca = PCA(3, missing="mean", scale=True, svd_solver=solver, device=device).fit(X)
        assert not pca.components_[:, 1].any()
        close(pca.transform(np.nan_to_num(X, nan=7)), Reference(B[:100], 3, scale=True).transform(B[:100]), 1e-7)

    def test_weights_set_how_many_components_there_are(self, solver, device):
        X = known(3, [2, 1], 9)
        assert PCA(svd_solver=solver, device=device).fit(X, sample_weight=[2, 1, 3]).n_components_ == 6

    def test_mle(self, solver, device):
        X = known(400, [6, 5, 4], 12) + np.random.default_rng(1).standard_normal((400, 12))
        for data in (X, iter([X[:100], X[100:]])):
            pca = PCA("mle", svd_solver=solver, device=device)
            close(pca.fit_transform(data), Reference(X, 3).transform(X), 1e-7)
            assert pca.noise_variance_ == pytest.approx(Reference(X, 3).noise)


def test_rounding_noise_in_wide_data_is_null(device):
    X = known(20, [3, 2, 1], 200_000).astype(np.float32)
    scores = PCA(whiten=True, device=device).fit_transform(X)
    close(scores[:, :3].std(axis=0, ddof=1), np.ones(3), 1e-4)
    assert scores.shape == (20, 20) and not scores[:, 3:].any()


def test_a_large_mean_is_subtracted_before_multiplying(device):
    X = (B + 1e6).astype(np.float32)
    pca, truth = PCA(2, device=device).fit(X), Reference(X, 2)
    np.testing.assert_allclose(pca.transform(X), truth.transform(X), atol=1e-5)
    for rows in (X, sparse.csr_array(X)):
        close(pca.squared_residual(rows), (truth.residual(X) ** 2).sum(axis=1), 1e-5)


@pytest.mark.parametrize("total", [1, np.nextafter(1, 2), 1 + 1e-9, 1.9])
@pytest.mark.parametrize("kind", [PCA, IncrementalPCA])
def test_weights_that_add_up_to_one_are_refused(kind, total):
    with pytest.raises(ValueError, match=r"w \* len\(w\) / w.sum\(\)"):
        kind().fit(B[:8], sample_weight=np.full(8, total / 8))


@pytest.mark.parametrize("weights", [[1, -1, 1], [1, np.nan, 1], [1, np.inf, 1]])
def test_a_bad_weight_is_named(weights):
    with pytest.raises(ValueError, match=r"sample_weight\[1\]"):
        PCA().fit(B[:3], sample_weight=weights)


def test_fractional_weights(device):
    weights = np.random.default_rng(0).random(2000)
    pca = PCA(device=device).fit(B, sample_weight=weights)
    assert_promise(pca, B, weights=weights)
    assert pca.n_samples_ == pytest.approx(weights.sum())


@pytest.mark.parametrize("name", ["neurons10k_counts.npz", "minilm_sentences.npy"])
def test_dead_columns_give_finite_results(name):
    path = data_file(f"matrices/{name}")
    X = np.load(path)
    X = X if name.endswith("npy") else sparse.load_npz(path) if "indptr" in X else X[X.files[0]]
    pca, X = PCA(10, scale=True, whiten=True), X[:1500]
    for result in (pca.fit_transform(X), pca.score_samples(X), pca.squared_residual(X), pca.control_limits(X=X)):
        assert np.isfinite(result).all()


def test_scaled_deviations_are_rs():
    arrests = PCA(scale=True).fit(data_file("files/text/usarrests_R_write_csv.csv"))
    np.testing.assert_allclose(arrests.summary().deviation, [1.5748783, 0.9948694, 0.5971291, 0.4164494], atol=5e-8)
    cells = PCA(5, scale=True).fit(data_file("matrices/nci60.npz")).summary().deviation
    assert cells[0] == pytest.approx(27.8535, abs=5e-5)
    np.testing.assert_allclose(cells[1:], [21.48136, 19.82046, 17.03256, 15.97181], atol=5e-6)
