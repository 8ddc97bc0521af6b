"""Each member gets what its own PCA would."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupca import PCA, BatchedPCA
from tests import standin
from tests.batched.members import KINDS, assert_each_is_its_own_pca, batch, host, member
from tests.truth import data_file, known

SHAPES = [(2, 1), (9, 1), (12, 2), (32, 3), (3, 3), (20, 4), (2, 6), (4, 30), (25, 7), (60, 24), (24, 60), (17, 17)]


def check_random_batch(seed, device):
    random = np.random.default_rng(seed)
    pick = lambda *choices: choices[random.integers(len(choices))]  # noqa: E731
    (n, d), ragged = pick(*SHAPES), pick(False, False, True)
    lengths = n + random.integers(n, size=5) * ragged
    dtype = pick("f4", "f8")
    members = [member(pick(*KINDS), rows, d, random).astype(dtype) for rows in lengths]
    weights = pick(None, None, [random.integers(2, size=rows) for rows in lengths], [*map(random.random, lengths)])
    for each in weights or ():
        each[-2:] = 1 + pick(0, 1)
    samples = int(min(lengths if weights is None else map(np.sum, weights)))
    pca = BatchedPCA(
        pick(None, 0.83, 1, min(samples, d, 3), min(samples, d)),
        center=pick(True, True, False),
        scale=pick(False, False, True, random.uniform(0.1, 10, d)),
        svd_solver=pick("auto", "auto", "auto", "full"),
        device=device,
    )
    pca.fit(members if ragged else np.stack(members), sample_weight=weights)
    assert_each_is_its_own_pca(pca, members, weights)
    return pca


@settings(max_examples=120)
@given(st.integers(0, 2**32))
def test_random_batches(seed):
    check_random_batch(seed, "cpu")


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_random_batches_on_the_stand_in(seed):
    with standin.installed():
        check_random_batch(seed, "cuda")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("n", "d", "k"), [(32, 3, 3), (80, 32, 4), (40, 90, 3), (10, 40, None), (50, 12, None)])
def test_no_kind_of_member_needs_a_fit_of_its_own(device, n, d, k, dtype):
    X = batch(KINDS, n, d, dtype)
    pca = BatchedPCA(k, device=device).fit(X)
    assert_each_is_its_own_pca(pca, X)
    rungs = dict(zip(KINDS, pca.rung_, strict=True))
    assert max(rungs.values()) <= 1
    assert [rungs[kind] for kind in ("plain", "flat", "constant", "dead column", "far", "tiny", "huge")] == [0] * 7


def test_only_the_members_that_need_it_climb(device):
    X = np.stack([known(100, [1, 0.1, last], 3, seed) for seed, last in enumerate([0.01, 1e-10, 0.02, 0, 0.03])])
    pca = BatchedPCA(device=device).fit(X)
    assert pca.rung_.tolist() == [0, 1, 0, 1, 0]
    np.testing.assert_allclose(pca.explained_variance_[:, 2] ** 0.5, [0.01, 1e-10, 0.02, 0, 0.03], rtol=1e-5)
    assert "stacked products (3), stacked SVD (2) on" in str(pca.report_)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("offset", [0, 1, 1000])
def test_flat_neighbourhoods_give_their_normals(device, dtype, offset):
    random = np.random.default_rng(0)
    frames = np.linalg.qr(random.standard_normal((300, 3, 3)))[0]
    X = (random.standard_normal((300, 16, 2)) @ frames[:, :2] + offset).astype(dtype)
    pca = BatchedPCA(whiten=True, device=device)
    scores = pca.fit_transform(X)
    assert pca.rung_.max() <= 1
    assert not pca.explained_variance_[:, 2].any() and not scores[..., 2].any()
    np.testing.assert_allclose(abs(np.vecdot(pca.components_[:, 2], frames[:, 2])), 1, atol=1e-6)


@pytest.mark.parametrize("k", [3, 0.9, None])
def test_patch_tokens(k):
    X = np.load(data_file("matrices/dinov2_patch_tokens.npy"))
    pca = BatchedPCA(k).fit(X)
    assert_each_is_its_own_pca(pca, X)
    assert not pca.rung_.any()
    np.testing.assert_allclose(pca.components_[:, :3], [PCA(3).fit(x).components_ for x in X], atol=1e-4)


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "f2", "?", ">f4"])
def test_other_dtypes(device, dtype):
    X = (np.random.default_rng(0).integers(0, 250, (4, 30, 6)) % (2 if dtype == "?" else 251)).astype(dtype)
    pca = BatchedPCA(4, device=device).fit(X)
    assert_each_is_its_own_pca(pca, X)
    assert pca.components_.dtype == pca.transform(X).dtype == PCA(4).fit(X[0]).components_.dtype


def test_integers_beyond_float64_get_their_own_fit():
    X = np.random.default_rng(0).integers(0, 10**6, (3, 40, 3))
    expected = BatchedPCA().fit(X).explained_variance_
    X[1] += 1_700_000_000_000_000_000
    pca = BatchedPCA().fit(X)
    assert pca.rung_.tolist() == [0, 2, 0]
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-8)


@pytest.mark.parametrize("missing", ["drop", "mean"])
@pytest.mark.parametrize(("n", "d"), [(30, 3), (40, 12), (10, 14)])
def test_gaps(device, missing, n, d):
    X = batch(["plain", "far", "plain", "dead column"], n, d)
    X[0, [1, 4], [0, 2]] = X[1, 0] = X[3, 5] = np.nan
    pca = BatchedPCA(missing=missing, device=device)
    scores = pca.fit_transform(X)
    assert_each_is_its_own_pca(pca, X)
    assert pca.rung_.max() <= 1
    for x, found in zip(X, scores, strict=True):
        np.testing.assert_allclose(found[:, :3], PCA(3, missing=missing).fit_transform(x), atol=1e-7)


def test_a_weight_counts_rows_and_a_mask_hides_them(device):
    X, weights = batch(["plain"] * 3, 8, 10), np.array([[2, 1, 1, 3, 1, 1, 1, 4], [1] * 8, [0, 0, 1, 1, 1, 0, 1, 1]])
    X[2, 0], X[2, 5] = np.nan, np.inf
    pca = BatchedPCA(device=device)
    scores = pca.fit_transform(X, sample_weight=weights)
    assert pca.n_components_.tolist() == [10, 8, 5]
    assert_each_is_its_own_pca(pca, [x.repeat(w, axis=0) for x, w in zip(X, weights, strict=True)])
    assert np.isfinite(scores[weights > 0]).all()
    alone = BatchedPCA("mle", device=device).fit(X[..., :4], sample_weight=weights > 0)
    assert_each_is_its_own_pca(alone, [x[w > 0, :4] for x, w in zip(X, weights, strict=True)])


@pytest.mark.parametrize("whiten", [False, True, "zca"])
@pytest.mark.parametrize("options", [{}, {"scale": True, "whiten_epsilon": 0.1}, {"center": False}])
@pytest.mark.parametrize(("n", "d", "k"), [(30, 3, None), (40, 10, 0.9), (6, 20, None)])
def test_scores_and_their_inverse(device, n, d, k, whiten, options):
    X, new = batch(["plain", "low rank", "constant"], n, d), batch(["plain"] * 3, 7, d, seed=1)
    pca = BatchedPCA(k, whiten=whiten, device=device, **options).fit(X)
    scores = pca.transform(new)
    rows = pca.inverse_transform(scores)
    for at, x in enumerate(X):
        own = PCA(k, whiten=whiten, device="cpu", **options).fit(x)
        expected = own.transform(new[at])
        width = expected.shape[1]
        np.testing.assert_allclose(scores[at, :, :width], expected, atol=1e-6)
        assert not scores[at, :, width:].any()
        np.testing.assert_allclose(rows[at], own.inverse_transform(expected), atol=1e-6)
        np.testing.assert_allclose(host(pca.loadings_)[at, :, : own.n_components_], own.loadings_, atol=1e-7)


def test_float32_keeps_its_digits_beside_a_large_mean_and_at_the_ends_of_its_range():
    B = known(2000, [3, 2, 1], 3)
    X = np.stack([B + 1e6, B * 1e20, B * 1e-25]).astype("f4")
    pca = BatchedPCA(whiten=True)
    scores = pca.fit_transform(X)
    assert scores.dtype == pca.components_.dtype == np.float32
    np.testing.assert_allclose(scores.std(axis=1, ddof=1, dtype=float), 1, rtol=1e-5)
    np.testing.assert_allclose(scores.mean(axis=1, dtype=float), 0, atol=1e-5)
    np.testing.assert_allclose(pca.explained_variance_[1:], np.outer([1e40, 1e-50], [9, 4, 1]), rtol=1e-5)


def test_a_few_components_of_large_members_take_no_full_eigendecomposition(monkeypatch):
    X, orders, eigh = batch(["plain", "low rank", "constant"], 150, 200, "f4"), [], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda a: orders.append(a.shape[-1]) or eigh(a))
    pca = BatchedPCA(3).fit(X)
    assert 0 < max(orders) < 16
    assert_each_is_its_own_pca(pca, X)


def test_an_axis_just_above_a_flat_spectrum_is_found():
    X = np.stack([known(300, [1 + bump, *[1] * 199], 200, seed) for seed, bump in enumerate([3e-4, 1e-3, 1e-2])])
    X = X.astype("f4")
    assert_each_is_its_own_pca(BatchedPCA(1).fit(X), X)


def test_very_large_members_get_their_own_fits():
    X = np.random.default_rng(0).standard_normal((2, 4000, 500), np.float32) * np.arange(1, 501, dtype="f4") ** -1
    pca = BatchedPCA(2).fit(X)
    assert pca.rung_.tolist() == [2, 2]
    np.testing.assert_allclose(pca.transform(X), [PCA(2).fit_transform(x) for x in X], atol=1e-3)
