"""Inputs on which other PCA tools go wrong, by every way in."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from gpupca import PCA, PrecisionError
from gpupca.backends import devices
from tests.truth import assert_promise, data_file, known

B = known(2000, [3, 2, 1], 3)
WAYS = ["auto", "covariance_eigh", "full", "krylov", "csr", "csr krylov", "stream"]


@pytest.fixture(params=WAYS)
def fit(request, device):
    def run(X, *args, **parameters):
        way = request.param
        solver = way.split()[-1] if way not in ("csr", "stream") else "auto"
        data = sp.csr_array(X) if way.startswith("csr") else X
        if way == "stream":  # The small budget makes it summarise these few rows rather than hold them.
            data, parameters["memory"] = iter(np.array_split(X, 7)), max(400 * X.shape[1] ** 2, len(X) * 20, 30_000)
        return PCA(*args, svd_solver=solver, device=device, **parameters).fit(data)

    return run


@pytest.mark.parametrize(("offset", "dtype"), [(1e4, np.float32), (1.7e9, np.float64)])
def test_large_mean(fit, offset, dtype):
    X = (B + offset).astype(dtype)
    pca = fit(X)
    assert_allclose(pca.explained_variance_, [9, 4, 1], rtol=1e-3)
    assert_promise(pca, X)


@pytest.mark.parametrize("fit", [way for way in WAYS if "csr" not in way], indirect=True)
def test_integers_too_long_for_float64(fit):
    steps = np.rint(B * 1e5).astype(np.int64)
    assert_allclose(
        fit(steps + 1_700_000_000_000_000_000).explained_variance_, fit(steps).explained_variance_, rtol=1e-8
    )


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_large_mean_in_transform(device, form):
    X = (B + 1e6).astype(np.float32)
    pca, exact = PCA(device=device).fit(X), X.astype(float)
    assert_allclose(pca.transform(form(X)), (exact - exact.mean(axis=0)) @ pca.components_.T, atol=1e-5)


def test_drifting_sums(fit):
    pca = fit(np.tile(np.float32([[299, 301], [301, 299]]), (500_000, 1)))
    assert_allclose(pca.mean_, 300, rtol=1e-7)
    assert_allclose(pca.explained_variance_, [2, 0], rtol=1e-5)


def test_drifting_mean(fit):
    X = B.copy()
    X[:286] += 3e5
    assert_promise(fit(X), X)


def test_range_of_scales(fit):
    X = known(2000, [1e4, 1, 0.1], 3).astype(np.float32)
    assert_allclose(fit(X).explained_variance_, [1e8, 1, 0.01], rtol=1e-3)


@pytest.mark.parametrize(("decades", "dtype"), [(4, np.float32), (10, np.float64)])
def test_collinear(fit, decades, dtype):
    X = known(2000, np.logspace(0, -decades, 12), 12).astype(dtype)
    assert_promise(fit(X), X)


@pytest.mark.parametrize("size", [1e18, 1e-9, 1e-30])
def test_overflow_and_underflow(fit, size):
    X = (B * size).astype(np.float32)
    assert_allclose(fit(X, whiten=True).transform(X).std(axis=0, ddof=1), 1, rtol=1e-4)


@pytest.mark.parametrize(("size", "fault"), [(1e200, "too large"), (1e-200, "too small")])
def test_values_beyond_float64_are_refused(fit, size, fault):
    with pytest.raises(ValueError, match=fault):
        fit(B * size)


def test_whitened_nulls(fit):
    X = known(1000, [3, 2, 1], 8)
    scores = fit(X, whiten=True).transform(X + 1e-6)
    assert not scores[:, 3:].any()
    assert_allclose(scores[:, :3].std(axis=0, ddof=1), 1)


def test_null_axes_are_the_same_on_every_route(fit):
    X = known(1000, [3, 2, 1], 8)
    assert_allclose(fit(X).components_, PCA(svd_solver="gram", device="cpu").fit(X).components_, atol=1e-7)


def test_rounding_noise_in_wide_data(device):
    X = known(20, [3, 2, 1], 200_000).astype(np.float32)
    scores = PCA(whiten=True, device=device).fit_transform(X)
    assert_allclose(scores.std(axis=0, ddof=1), [1] * 3 + [0] * 17, atol=1e-4)


def test_faint_columns_count_once_scaled(fit):
    X = (B * [1, 2e-33, 1]).astype(np.float32)
    assert_promise(fit(X, scale=True), X, scale=True)


def test_dead_columns(device):
    for X in (
        sp.load_npz(data_file("matrices/neurons10k_counts.npz")),
        np.load(data_file("matrices/minilm_sentences.npy")),
    ):
        pca = PCA(5, scale=True, whiten=True, device=device).fit(X)
        assert_allclose(pca.transform(X).std(axis=0, ddof=1), 1, rtol=1e-3)


@pytest.mark.parametrize("solver", ["auto", "gram", "krylov"])
def test_flat_spectrum(device, solver):
    X = known(600, np.linspace(1, 0.5, 100), 600)
    assert_promise(PCA(10, svd_solver=solver, device=device).fit(X), X)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tied_signs(fit, seed, dtype):
    assert (fit(known(2000, [2, 1], 2, seed).astype(dtype), scale=True).components_[:, 0] > 0).all()


def test_one_far_outlier_is_found(fit):
    X = np.random.default_rng(0).standard_normal((1_000_000, 2), np.float32)
    X[777_777] = [0, 1e5]
    assert_allclose(fit(X, 1).components_, [[0, 1]], atol=1e-4)


@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_a_signal_in_the_last_columns_is_found(device, solver):
    X = np.random.default_rng(0).standard_normal((100, 20_000), np.float32)
    X[:, -200:] += np.linspace(-9, 9, 100)[:, None]
    pca = PCA(1, svd_solver=solver, device=device).fit(X)
    assert_promise(pca, X)
    assert (pca.components_[0, -200:] ** 2).sum() > 0.9


def test_integer_wrap(fit):
    assert_allclose(fit(np.tile(np.uint8([[200, 0], [0, 200]]), (50, 1))).explained_variance_, [20202.02, 0], rtol=1e-6)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda X: X.astype(X.dtype.newbyteorder(">")),
    "long double": lambda X: X.astype(np.longdouble),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram", "full", "krylov"])
def test_layouts_give_one_answer_and_are_left_alone(device, layout, solver):
    plain = (known(300, [3, 2, 1], 70) + 5).astype(np.float32)
    X = LAYOUTS[layout](plain)
    X.flags.writeable = False
    pca = PCA(3, svd_solver=solver, device=device)
    assert_allclose(pca.fit_transform(X), PCA(3, device="cpu").fit_transform(plain), atol=1e-3)
    assert np.array_equal(X, plain)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(900, 20), (20, 9000)])
def test_files_memmaps_and_shards(device, tmp_path, order, shape):
    X = np.asarray(known(shape[0], [3, 2, 1], shape[1]) + 5, ">f8", order)
    for name, part in [("all", X), ("a", X[:7]), ("b", X[7:])]:
        np.save(tmp_path / f"{name}.npy", part)
    expected = PCA(3, device="cpu").fit_transform(X)
    shards = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for data in tmp_path / "all.npy", np.load(tmp_path / "all.npy", "r"), shards, [X[:7], X[7:7], X[7:]]:
        assert_allclose(PCA(3, memory="2MB", device=device).fit_transform(data), expected, atol=1e-8)


def test_sliceable_datasets(device, tmp_path):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    X = known(900, [3, 2, 1], 50) + 5
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for data in file.create_dataset("X", data=X, chunks=(64, 16)), zarr.array(X, chunks=(900, 8)):
            assert_allclose(PCA(3, device=device).fit_transform(data), PCA(3, device="cpu").fit_transform(X), atol=1e-8)


def test_all_constant(fit):
    pca = fit(np.full((2000, 3), 0.1), whiten=True)
    assert not pca.explained_variance_.any() and not pca.explained_variance_ratio_.any()
    assert not pca.transform(B).any()
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(3), atol=1e-12)


@pytest.mark.parametrize(("share", "count"), [(0.5, 1), (0.5 + 1e-9, 2), (0.8, 2), (0.999, 3)])
def test_a_fraction_keeps_the_fewest_that_reach_it(fit, share, count):
    assert fit(known(2000, np.sqrt([5, 3, 2]), 6), share).n_components_ == count


@pytest.mark.parametrize("rubbish", [0.0, np.nan])
@pytest.mark.parametrize("rows", [100, 50_000])
def test_an_eigensolver_that_returns_rubbish_gives_no_model(device, monkeypatch, rubbish, rows):
    backend, X = devices.choose(device, None, True), known(rows, [3, 2, 1], 3)

    def broken(self, matrix, *_):
        return self.xp.full(3, rubbish), self.xp.full((3, 3), rubbish)

    monkeypatch.setattr(type(backend), "eigh", broken)
    pca = PCA(device=device).fit(X)
    assert_promise(pca, X)
    monkeypatch.setattr(type(backend), "svd", broken)
    monkeypatch.setattr(
        np.linalg, "eigh", lambda matrix: (np.full(len(matrix), rubbish), np.full(matrix.shape, rubbish))
    )
    with pytest.raises(PrecisionError):
        PCA(device=device).fit(X)


@pytest.mark.slow
def test_more_than_2_to_the_31_values():
    n = 2**21 + 2
    X = np.zeros((n, 1024), np.int8)  # Pages that are only read take no memory.
    X[-2:, -1] = 100, -100
    pca = PCA(1, device="cpu").fit(X)
    assert_allclose(pca.explained_variance_, 20000 / (n - 1), rtol=1e-6)
    assert_allclose(pca.components_[0, -1], 1)


@pytest.mark.parametrize("k", [1, 0.95, None])
def test_a_null_component_that_is_large_stays_in_the_total(fit, k):
    X = (known(5000, [1, 1], 2) * [1, 8] + [0, 1e8]).astype(np.float32)  # like float32 times: all rounding
    variances, pca = np.linalg.eigvalsh(np.cov(X.T.astype(float)))[::-1], fit(X, k, whiten=True)
    assert_allclose(pca.explained_variance_ratio_, variances[: pca.n_components_] / variances.sum(), rtol=1e-4)
    assert not pca.transform(X)[:, 0].any()


@pytest.mark.parametrize("k", [3, 0.95])
def test_a_faint_remainder_is_measured(fit, k):
    X = known(100_000, [3, 2, 1] + [1e-4] * 29, 32).astype(np.float32)
    assert_allclose(fit(X, k).noise_variance_, 1e-8, rtol=1e-3)


@pytest.mark.parametrize("solver", ["covariance_eigh", "krylov"])
def test_duplicates_in_small_integers_mean_what_toarray_says(device, solver):
    X = sp.csr_array((np.uint8([200, 200, 5]), [0, 0, 1], [0, 2, 3, 3]), shape=(3, 2))
    assert_allclose(PCA(svd_solver=solver, device=device).fit_transform(X), PCA().fit_transform(X.toarray()), atol=1e-3)


@pytest.mark.parametrize("weights", [[5], [0.3, 1.9, 2.2]])
def test_weighted_copies_of_one_row(device, weights):
    pca = PCA(0.9, device=device).fit(np.tile([0.1, 0.7, 1.3], (len(weights), 1)), sample_weight=weights)
    assert pca.explained_variance_.tolist() == [0]
