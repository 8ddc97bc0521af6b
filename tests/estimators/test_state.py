"""What an estimator remembers: attributes, refits, partial fits, files and pickles."""

import copy
import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import gpupca
from gpupca import PCA, IncrementalPCA, datasets, model
from gpupca.fit.incremental import IncrementalFit
from gpupca.fit.run import fit
from gpupca.model.selection import log_evidence
from gpupca.options import Options
from tests import standin
from tests.estimators.reference import Reference, close
from tests.truth import known

X = known(90, [9, 5, 3, 2, 1], 5) + np.arange(5)
ARRAYS = ["components_", "explained_variance_", "explained_variance_ratio_", "singular_values_", "mean_", "loadings_"]
both = pytest.mark.parametrize("kind", [PCA, IncrementalPCA])


def assert_same(one, other, tol=1e-9):
    for name in [*ARRAYS, "noise_variance_", "n_samples_", "n_components_", "n_features_in_"]:
        close(getattr(one, name), getattr(other, name), tol, name)


def wide_attributes(pca):
    return {name for name in [*ARRAYS, "noise_variance_"] if getattr(pca, name).dtype == np.float64}


@pytest.mark.parametrize(
    "data, tol, wide",
    [
        (X, None, set()),
        (X + 1e5, None, {"mean_"}),
        (X * 1e20, None, {"explained_variance_", "noise_variance_"}),
        (X * 1e-25, None, {"explained_variance_", "noise_variance_"}),
        (X, 1e-9, {*ARRAYS, "noise_variance_"}),
    ],
)
def test_float32_attributes_widen_only_where_they_must(data, tol, wide):
    assert wide_attributes(PCA(2, tol=tol).fit(data.astype(np.float32))) == wide


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int8, np.int64, bool])
def test_other_types_give_float64(dtype):
    assert wide_attributes(PCA(2).fit((X > 1).astype(dtype))) == {*ARRAYS, "noise_variance_"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [*ARRAYS, "scale_"])
def test_attributes_cannot_be_changed(name, dtype):
    fitted = PCA(2, scale=True).fit(X.astype(dtype))
    getattr(fitted, name)
    for pca in (fitted, pickle.loads(pickle.dumps(fitted)), copy.deepcopy(fitted)):
        for array in (getattr(pca, name), pca.model_.components):
            with pytest.raises(ValueError, match="read-only"):
                array[0] *= -1
        with pytest.raises(AttributeError, match="cannot be changed"):
            setattr(pca, name, 0)


def test_the_callers_divisors_stay_theirs():
    divisors = np.arange(1.0, 6)
    pca = PCA(2, scale=divisors).fit(X)
    divisors[0] = 9
    assert pca.scale_[0] == 1 and pca.fit(X).scale_[0] == 9


@both
def test_an_unfitted_estimator(kind):
    assert not hasattr(kind(), "components_")
    for call in ("transform", "inverse_transform", "score", "hotelling_t2", "keep", "save"):
        with pytest.raises(NotFittedError):
            getattr(kind(), call)(2)


@both
def test_a_refit_is_as_a_fresh_object(kind):
    pca, second = kind().fit(known(50, np.arange(8, 0, -1), 8)), X[:30]
    pca.transform(np.ones((1, 8))), [getattr(pca, name) for name in ARRAYS]
    assert_same(pca.fit(second), kind().fit(second), 0)
    np.testing.assert_array_equal(pca.transform(second), kind().fit_transform(second))


@both
@pytest.mark.parametrize("method", ["fit", "fit_transform", "partial_fit"])
def test_a_failure_leaves_the_fit_as_it_was(method, kind):
    def broken():
        yield X[:10]
        raise OSError("unplugged")

    pca, spoilt = kind(2).partial_fit(X[:50]), np.where(X > 15, np.inf, X)
    for bad in (spoilt, broken(), X[:, :1], [["a", "b"]]):
        with pytest.raises((ValueError, OSError)):
            getattr(pca, method)(bad)
        assert_same(pca, PCA(2).fit(X[:50]))
    assert_same(pca.partial_fit(X[50:]), PCA(2).fit(X))


@pytest.mark.parametrize("start", ["fit", "fit_transform", "partial_fit"])
@pytest.mark.parametrize("options", [{}, {"missing": "mean"}, {"scale": True}])
def test_incremental_pca_goes_on_exactly(start, options, device):
    pca = IncrementalPCA(2, device=device, **options)
    getattr(pca, start)(iter([X[:20], X[20:40]]))
    assert_same(pca, PCA(2, **options).fit(X[:40]))
    pca = pickle.loads(pickle.dumps(pca)).partial_fit(X[40:])
    assert_same(pca, PCA(2, **options).fit(X))
    close(pca.var_, X.var(axis=0), 1e-12)
    assert pca.n_samples_seen_ == 90


def test_a_pickle_holds_no_training_row():
    assert X[17].tobytes() not in pickle.dumps(IncrementalPCA(2).fit(X))


def test_partial_fit_never_forgets_rows(tmp_path):
    IncrementalPCA(2).fit(X).save(tmp_path / "model.npz")
    for pca in (PCA(2).fit(X), gpupca.load(tmp_path / "model.npz")):
        assert not hasattr(pca, "partial_fit")
        with pytest.raises(ValueError, match=r"cannot go on from PCA\.fit or gpupca\.load"):
            pca.partial_fit(X)


def test_rows_are_solved_once_when_first_read(monkeypatch):
    solved, solve = [], IncrementalFit.model
    monkeypatch.setattr(IncrementalFit, "model", lambda rows: solved.append(rows.n_rows) or solve(rows))
    pca = IncrementalPCA(3).partial_fit(X[:1])
    assert (pca.n_samples_seen_, pca.n_features_in_) == (1, 5)
    pca.partial_fit(X[1:2])
    assert solved == []
    with pytest.raises(NotFittedError, match="no model yet"):
        pca.transform(X)
    pca.partial_fit(X[2:]).transform(X), pca.components_, pca.report_
    assert solved == [2, 90]


def test_what_may_change_between_partial_fits():
    pca = PCA(2).partial_fit(X[:40])
    with pytest.raises(ValueError, match="scale has changed from False to True"):
        pca.set_params(scale=True).partial_fit(X[40:])
    pca.set_params(scale=False, whiten=True, memory="1GB").partial_fit(X[40:])
    close(pca.transform(X), Reference(X, 2, whiten=True).transform(X), 1e-9)
    with pytest.raises(ValueError, match="n_components=6 invalid for n_features=5"):
        PCA(6).partial_fit(X)


def test_whitening_follows_the_parameters_without_a_refit():
    pca = PCA(2).fit(X)
    for options in ({"whiten": True}, {"whiten": "zca", "whiten_epsilon": 1.0}, {"whiten": False}):
        close(pca.set_params(**options).transform(X), Reference(X, 2, **options).transform(X), 1e-9)


@both
@pytest.mark.parametrize("wanted", [2, 0.9, "mle", None])
def test_keep_is_as_a_new_fit(wanted, kind):
    whole = kind(whiten=True).fit(X).set_output(transform="default")
    smaller, direct = whole.keep(wanted), kind(wanted, whiten=True).fit(X)
    assert_same(smaller, direct)
    assert_same(clone(smaller).fit(X), direct)
    assert smaller.control_limits() == pytest.approx(direct.control_limits())
    smaller.set_output(transform="pandas")
    assert whole.n_components is None and whole.transform(X).shape == X.shape and type(whole.transform(X)) is np.ndarray


def test_what_was_kept_can_go_on():
    assert_same(IncrementalPCA().fit(X[:40]).keep(2).partial_fit(X[40:]), PCA(2).fit(X))


@pytest.mark.parametrize("wanted", [3, 0.99, "mle", -1, 1.5])
def test_keep_cannot_add_components(wanted):
    with pytest.raises(ValueError, match=r"Fit again|n_components must be"):
        PCA(2).fit(X).keep(wanted)


def test_minkas_evidence_is_scikit_learns():
    from sklearn.decomposition._pca import _assess_dimension

    variances = np.sort(np.random.default_rng(0).exponential(size=25))[::-1]
    close(log_evidence(variances, 80), [_assess_dimension(variances, k, 80) for k in range(1, 25)], 1e-12)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_mle_does_not_depend_on_the_unit(unit):
    assert PCA("mle").fit(unit * known(200, [5, 4, 1, 1, 1, 1], 6)).n_components_ == 2


@pytest.mark.parametrize(
    "pca",
    [
        PCA(0.9, scale=True, whiten="zca", whiten_epsilon=0.1, missing="mean", svd_solver="arpack", random_state=3),
        PCA(np.int64(2), center=False, scale=np.arange(1.0, 6), tol=1e-6, n_oversamples=4),
        PCA(0),
        IncrementalPCA("mle", batch_size=7),
    ],
)
def test_load_restores_the_model_and_its_parameters(pca, tmp_path):
    pca.fit(X).save(tmp_path / "model.npz")
    loaded = gpupca.load(tmp_path / "model.npz")
    assert type(loaded) is type(pca)
    np.testing.assert_equal(loaded.get_params(), pca.get_params())
    np.testing.assert_array_equal(loaded.transform(X), pca.transform(X))
    assert loaded.score(X) == pca.score(X)
    assert loaded.control_limits(corrected=False) == pca.control_limits(corrected=False)


def test_a_file_from_the_command_line_shows_its_parameters(tmp_path):
    table = np.c_[X, np.full(90, 3.0)]
    model.save(fit(table, Options(0.8, scale=True, whiten=True)), tmp_path / "model.npz")
    loaded = gpupca.load(tmp_path / "model.npz")
    assert loaded.scale is True and loaded.whiten is True
    assert_same(clone(loaded).fit(table), loaded)


def test_a_model_from_a_gpu_works_without_one(tmp_path, monkeypatch):
    with standin.installed():
        PCA(2, device="cuda").fit(X).save(tmp_path / "model.npz")
        monkeypatch.setenv("GPUPCA_DEVICE", "cuda")
        pickles = [pickle.dumps(pca) for pca in (PCA(2).fit(X), PCA(2).partial_fit(X))]
        monkeypatch.delenv("GPUPCA_DEVICE")
    loaded = gpupca.load(tmp_path / "model.npz")
    assert loaded.report_.device == "cuda:0"
    for pca in (loaded, *map(pickle.loads, pickles)):
        close(pca.transform(X), Reference(X, 2).transform(X), 1e-9)


@pytest.mark.parametrize("make", [int, np.int64, np.random.RandomState, np.random.default_rng])
def test_random_state(make):
    data = known(200, np.linspace(2, 1, 150), 150)
    first, again, other = (PCA(2, svd_solver="krylov", random_state=make(seed)).fit(data) for seed in (1, 1, 2))
    assert_same(first, again, 0)
    assert_same(first, other, 1e-5)
    assert not np.array_equal(first.components_, other.components_)


@pytest.mark.parametrize(
    "name, value",
    [("random_state", -1), ("random_state", "a"), ("n_components", False), ("n_components", 1.0), ("whiten", "pca")],
)
def test_a_bad_parameter_is_named(name, value):
    PCA(1).fit(X)  # 1.0 and True equal 1, and must not pass on its ticket.
    with pytest.raises(ValueError, match=f"{name} must be"):
        PCA(**{name: value}).fit(X)


def test_the_importance_table():
    assert repr(PCA(2).fit(datasets.hald()).summary()).splitlines() == [
        "component    deviation     variance   proportion   cumulative",
        "PC1            22.7552      517.797       0.8660       0.8660",
        "PC2            8.21562      67.4964       0.1129       0.9789",
    ]
