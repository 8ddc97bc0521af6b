"""T², Q, their limits, and the likelihood."""

import numpy as np
import pytest
from scipy import sparse, stats

from gpupca import PCA, BadValue, BudgetError, datasets
from gpupca.options import Options
from gpupca.transform import diagnostics
from gpupca.transform.run import iter_transform
from tests.estimators.reference import SOLVERS, Reference, close
from tests.truth import data_file, known, peak_of

RANKS = np.arange(1.0, 151)
SPECTRA = {
    "flat": np.linspace(1, 0.5, 150),
    "slow": RANKS**-0.5,
    "steep": 0.5**RANKS + 1e-4,
    "one left over": np.r_[9, 8, 7, 3, np.full(146, 0.3)],
}


def test_hald():
    published = [3.3179, 2.0079, 0.5874, 1.7382, 0.2955, 0.4228, 3.2457, 2.6914, 1.3619, 2.9903, 2.4371, 1.3788, 1.5251]
    X = datasets.hald()
    np.testing.assert_allclose(PCA(0.95).fit(X).hotelling_t2(X), published, atol=5e-5)
    np.testing.assert_allclose(PCA().fit(X).summary().cumulative, [0.8660, 0.9789, 0.9996, 1], atol=5e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_tennessee_eastman(solver, device):
    pca = PCA(11, scale=True, svd_solver=solver, device=device).fit(data_file("matrices/tep_train.npy"))
    t2, q = pca.control_limits(0.99, corrected=False)
    assert (t2, q) == pytest.approx((25.690202, 41.687625), abs=2e-6)
    faulty = np.load(data_file("matrices/tep_test_fault04.npy"))[160:]
    assert (pca.hotelling_t2(faulty) > t2).mean() == 0.0875
    assert (pca.squared_residual(faulty) > q).mean() == 0.99625
    # Fault 4 is a step in the reactor's cooling water, which the controller meets with more flow: column 50.
    assert pca.q_contributions(faulty).mean(axis=0).argmax() == 50


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_q_limit_where_the_textbooks_collapses(solver):
    X = np.load(data_file("matrices/gasoline_nir.npy"))
    pca, rest = PCA(3, svd_solver=solver).fit(X), Reference(X, 3).rest
    t1, t2, t3 = ((rest**power).sum() for power in (1, 2, 3))
    assert 1 - 2 * t1 * t3 / (3 * t2**2) < 0
    freedom = t2**3 / t3**2
    limit = pca.control_limits(corrected=False).q
    assert limit == pytest.approx(t1 + t3 / t2 * (stats.chi2(freedom).ppf(0.99) - freedom), rel=1e-5)
    assert (pca.squared_residual(X) > limit).sum() <= 2


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_textbooks_q_limit_flags_one_row_in_a_hundred_if_the_variances_are_true(spectrum, solver):
    std = SPECTRA[spectrum]
    limit = PCA(3, svd_solver=solver).fit(known(300, std, 150)).control_limits(corrected=False).q
    residuals = np.random.default_rng(0).standard_normal((20_000, 147), np.float32) ** 2 @ std[3:] ** 2
    assert 0.007 < (residuals > limit).mean() < 0.013


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_krylov_estimate_of_the_q_limit_is_within_one_percent(spectrum):
    X = known(300, SPECTRA[spectrum], 150)
    exact = PCA(3, svd_solver="full").fit(X).control_limits(corrected=False).q
    for seed in range(3):
        pca = PCA(3, svd_solver="krylov", random_state=seed).fit(X)
        assert pca.control_limits(corrected=False).q == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, lambda X: iter(np.array_split(X, 3))])
def test_limits_from_normal_rows_are_their_quantiles(form, device):
    X = np.random.default_rng(0).standard_t(3, (700, 6))
    truth, normal = Reference(X[:200], 2), X[200:]
    expected = np.quantile([truth.t2(normal), (truth.residual(normal) ** 2).sum(axis=1)], 0.95, axis=1)
    close(np.array(PCA(2, device=device).fit(X[:200]).control_limits(0.95, form(normal))), expected, 1e-9)


def test_limits_need_enough_complete_normal_rows():
    X = np.random.default_rng(0).standard_normal((100, 4))
    pca = PCA(2, missing="drop").fit(X)
    assert np.isfinite(pca.control_limits(X=X)).all()
    X[3, 1] = np.nan
    with pytest.raises(ValueError, match="at least 100 complete normal rows, and there are 99"):
        pca.control_limits(X=X)


@pytest.mark.parametrize("center", [True, False])
def test_the_t2_limit_allows_for_a_small_training_set(center):
    random = np.random.default_rng(0)
    flagged = []
    for _ in range(600):
        pca = PCA(center=center).fit(random.standard_normal((8, 3)))
        flagged.append((pca.hotelling_t2(random.standard_normal((50, 3))) > pca.control_limits(0.9).t2).mean())
    assert np.mean(flagged) == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [3, 5, 8])
def test_rounding_raises_no_alarm(k, dtype, solver):
    X = (known(200, [3, 2, 1], 8) + 5).astype(dtype)
    pca = PCA(k, svd_solver=solver).fit(X)
    limit = pca.control_limits().q
    assert limit < 1e-8
    for rows in (X, sparse.csr_array(X)):
        assert (pca.squared_residual(rows) <= limit).all()


def test_a_small_residual_keeps_its_digits(device):
    X = known(500, [100, 50, 0.01, 0.01], 4).astype(np.float32)
    expected = (Reference(X, 2).residual(X) ** 2).sum(axis=1)
    close(PCA(2, device=device).fit(X).squared_residual(X), expected, 1e-4)


def test_duplicate_sparse_entries_are_added_first():
    X = known(30, [3, 2, 1], 3)
    halves = sparse.csr_array((np.tile(X / 2, 2).ravel(), np.tile([0, 1, 2], 60), np.arange(31) * 6), shape=X.shape)
    pca = PCA(1).fit(X)
    close(pca.squared_residual(halves), pca.squared_residual(X), 1e-12)
    assert halves.nnz == 180


def test_the_monitor_kernel_gives_both(device):
    X = known(3000, [3, 2, 1, 0.5], 20)
    truth, model = Reference(X, 2), PCA(2).fit(X).model_
    found = np.concatenate(list(iter_transform(diagnostics.Monitor, model, X, Options(device=device, memory="1MB"))))
    close(found, np.c_[truth.t2(X), (truth.residual(X) ** 2).sum(axis=1)], 1e-9)


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "method", ["hotelling_t2", "squared_residual", "t2_contributions", "q_contributions", "score_samples"]
)
def test_a_bad_value_is_placed(method, value, k):
    X = known(30, [3, 2, 1], 3)
    pca, X[7, 1] = PCA(k).fit(X), value
    for rows in (X, sparse.csr_array(X)):
        with pytest.raises(BadValue, match="row 7, column 1"):
            getattr(pca, method)(rows)


@pytest.mark.parametrize("level", [0, 1, 99, "high", np.nan])
def test_a_bad_level(level):
    with pytest.raises(ValueError, match="level must be a probability"):
        PCA(2).fit(datasets.hald()).control_limits(level)


def test_a_model_with_no_noise_does_not_win_on_new_rows():
    random = np.random.default_rng(0)
    X = known(60, [9, 7], 40) + random.standard_normal((60, 40))
    scores = [PCA(k).fit(X[:10]).score(X[10:]) for k in (0, 2, 9, 10)]
    assert np.isfinite(scores).all() and np.argmax(scores) == 1


def test_constant_data_has_defined_results():
    for value in (0.0, 5.0):
        X = np.full((6, 3), value)
        pca = PCA(2).fit(X)
        assert not pca.hotelling_t2(X).any() and not pca.squared_residual(X).any()
        assert np.isfinite([pca.score(X), *pca.control_limits()]).all()


def test_wide_data_is_scored_without_a_square_matrix():
    X = known(20, [3, 2, 1], 200_000)

    def work():
        pca = PCA(2).fit(X)
        return pca, pca.score(X), pca.hotelling_t2(X)

    (pca, score, t2), peak = peak_of(work)
    assert peak < 4 * X.nbytes
    d = X.shape[1]
    assert score == pytest.approx(-(d * np.log(2 * np.pi) + np.log(36) - (d - 2) * np.log(d - 2) + d * 19 / 20) / 2)
    close(t2, Reference(X, 2).t2(X), 1e-8)
    for square in (pca.get_covariance, pca.get_precision, pca.set_params(whiten="zca").get_whitening_matrix):
        with pytest.raises(BudgetError, match="200,000 x 200,000"):
            square()


def test_thirty_samples_of_a_million_features():
    random = np.random.default_rng(0)
    X, row = random.standard_normal((30, 10**6), np.float32), random.standard_normal((1, 10**6), np.float32)

    def work():
        pca = PCA(29).fit(X)
        return pca, pca.transform(row), pca.score_samples(row), pca.squared_residual(row)

    (pca, scores, likelihood, q), peak = peak_of(work)
    assert peak < 2 * X.nbytes + pca.components_.nbytes  # and the input itself makes three times
    centred = row[0] - X.mean(axis=0, dtype=float)
    expected = np.array([axis @ centred for axis in pca.components_])
    close(scores[0], expected, 1e-4)
    assert q[0] == pytest.approx(centred @ centred - expected @ expected, rel=1e-5)
    assert -np.inf < likelihood[0] < pca.score(X[:1])
