"""Every way to give a batch or take its results, what is refused, and how much memory is used."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.base import clone

import gpupca
from gpupca import PCA, BatchedPCA
from tests.batched.members import assert_each_is_its_own_pca, batch, member
from tests.truth import peak_of

X = batch(["plain", "low rank", "far", "constant", "steep", "flat"], 20, 5)
ATTRIBUTES = [name for name in vars(BatchedPCA) if name.endswith("_") and name[0] != "_" and name != "report_"]


def stored(kind, array, folder):
    np.save(folder / "x.npy", np.asfortranarray(array) if "fortran" in kind else array)
    np.savez(folder / "x.npz", tokens=array, other=array[..., :2])
    h5py = pytest.importorskip("h5py")
    with h5py.File(folder / "x.h5", "w") as file:
        file["tokens"] = array
    return {
        "array": lambda: array,
        "fortran": lambda: np.asfortranarray(array),
        "reversed": lambda: array[..., ::-1, ::-1].copy()[..., ::-1, ::-1],
        "memmap": lambda: np.load(folder / "x.npy", mmap_mode="r"),
        "path": lambda: folder / "x.npy",
        "fortran path": lambda: str(folder / "x.npy"),
        "scan": lambda: gpupca.scan(folder / "x.npz", key="tokens"),
        "dataset": lambda: h5py.File(folder / "x.h5")["tokens"],
    }[kind]()


@pytest.mark.parametrize("leading", [(6,), (2, 3)])
@pytest.mark.parametrize("kind", ["array", "fortran", "reversed", "memmap", "path", "fortran path", "scan", "dataset"])
def test_any_storage_and_leading_axes(device, tmp_path, kind, leading):
    data = stored(kind, X.reshape(*leading, 20, 5), tmp_path)
    for k in 2, "mle":
        pca, expected = BatchedPCA(k, device=device), BatchedPCA(k, device="cpu")
        scores, flat = pca.fit_transform(data), expected.fit_transform(X)
        np.testing.assert_allclose(scores, flat.reshape(*leading, 20, -1), atol=1e-8)
        assert pca.components_.shape == (*leading, flat.shape[2], 5)
        assert pca.n_components_.shape == leading


def test_one_matrix_is_a_batch_with_no_leading_axes():
    pca = BatchedPCA(2).fit(X[0])
    np.testing.assert_allclose(pca.components_, PCA(2).fit(X[0]).components_)
    np.testing.assert_allclose(pca.transform(X[0]), PCA(2).fit_transform(X[0]))


def test_windows_with_shared_weights_and_an_untouched_input():
    series = np.random.default_rng(0).standard_normal((40, 3)).cumsum(axis=0)
    before, weights = series.copy(), np.linspace(0.1, 2, 10)
    windows = sliding_window_view(series, 10, axis=0).mT
    assert_each_is_its_own_pca(BatchedPCA().fit(windows, sample_weight=weights), windows, [weights] * len(windows))
    assert (series == before).all()


def test_a_list_gives_lists(device):
    random = np.random.default_rng(0)
    members = [member("plain", n, 6, random) for n in (3, 500, 40, 41, 4, 45, 2)]
    pca = BatchedPCA(device=device)
    pd = pytest.importorskip("pandas")
    scores = pca.fit_transform([pd.DataFrame(members[0]), *members[1:-1], members[-1].tolist()])
    assert_each_is_its_own_pca(pca, members)
    assert [each.shape for each in scores] == [(len(x), 6) for x in members]
    for x, rebuilt in zip(members, pca.inverse_transform(scores), strict=True):
        np.testing.assert_allclose(rebuilt, x, atol=1e-12)
    assert [len(each) for each in pca.transform([x[:at] for at, x in enumerate(members)])] == [0, 1, 2, 3, 4, 5, 2]


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(X.astype("f4")).requires_grad_()
    pca, expected = BatchedPCA(2), BatchedPCA(2).fit(X.astype("f4"))
    scores = pca.fit_transform(tensor, sample_weight=torch.ones(6, 20, dtype=bool))
    np.testing.assert_allclose(scores.detach().numpy(), expected.transform(X.astype("f4")), atol=1e-6)
    np.testing.assert_allclose(pca.components_.numpy(), expected.components_, atol=1e-6)
    assert all(isinstance(each, torch.Tensor) for each in pca.transform(list(tensor)))


@pytest.mark.parametrize("memory", [None, 100_000])
def test_out_is_an_array_or_a_file(device, tmp_path, memory):
    data = batch(["plain"] * 4, 600, 5, "f4").reshape(2, 2, 600, 5)
    pca = BatchedPCA(3, device=device).fit(data)
    expected, out = pca.transform(data), np.empty((2, 2, 600, 3))
    assert pca.set_params(memory=memory).transform(data, out=out) is out
    np.testing.assert_allclose(out, expected, atol=1e-6)
    pca.transform(data, out=tmp_path / "scores.npy")
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), expected, atol=1e-6)
    with pytest.raises(ValueError, match="which is the input"):
        pca.inverse_transform(tmp_path / "scores.npy", out=tmp_path / "scores.npy")
    with pytest.raises(ValueError, match=r"shape \(2, 2, 600, 3\)"):
        pca.transform(data, out=out[0])


@pytest.mark.parametrize(
    "options", [{}, {"n_components": 0.9, "scale": True, "whiten": "zca"}, {"scale": [1, 2, 3, 4, 5]}]
)
def test_saving_loading_and_pickling(tmp_path, options):
    data = X.reshape(2, 3, 20, 5).astype("f4")
    pca = BatchedPCA(**options).fit(data)
    pca.save(tmp_path / "batch.npz")
    for copy in gpupca.load(tmp_path / "batch.npz"), pickle.loads(pickle.dumps(pca)), clone(pca).fit(data):
        assert copy.get_params() == pca.get_params()
        np.testing.assert_array_equal(copy.transform(data), pca.transform(data), strict=True)
        for name in ATTRIBUTES:
            np.testing.assert_array_equal(getattr(copy, name), getattr(pca, name), strict=True)


def test_a_damaged_file_is_refused_and_a_single_model_still_loads(tmp_path):
    PCA(2).fit(X[0]).save(tmp_path / "one.npz")
    assert type(gpupca.load(tmp_path / "one.npz")) is PCA
    BatchedPCA(2).fit(X).save(tmp_path / "batch.npz")
    arrays = dict(np.load(tmp_path / "batch.npz"))
    for damage in {"mean": arrays["mean"][1:]}, {"axes": arrays["axes"] * np.nan}:
        np.savez(tmp_path / "batch.npz", **arrays | damage)
        with pytest.raises(ValueError, match="damaged"):
            gpupca.load(tmp_path / "batch.npz")


def test_it_needs_no_scikit_learn(tmp_path):
    code = (
        "import sys, numpy, gpupca; gpupca.BatchedPCA().fit(numpy.eye(3)[None]).save('m.npz'); gpupca.load('m.npz');"
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_is_placed_and_the_last_fit_stands(device, value):
    good = X.reshape(2, 3, 20, 5)
    pca, bad = BatchedPCA(2, device=device).fit(good), good.copy()
    before = pca.components_
    bad[1, 0, 7, 3] = value
    for call in pca.fit, pca.transform:
        with pytest.raises(gpupca.BadValue, match=r"Member \(1, 0\): .* row 7, column 3") as caught:
            call(bad)
        assert pickle.loads(pickle.dumps(caught.value)).member == (1, 0)
    assert pca.components_ is before
    with pytest.raises(gpupca.BadValue, match=r"Member 2: .* row 7, column 3"):
        pca.fit([X[0], X[1, :5], bad[1, 0, :19]])


def spoilt(at, weight):
    weights = np.ones((6, 20))
    weights[at] = weight
    return weights


@pytest.mark.parametrize(
    ("data", "k", "weights", "message"),
    [
        (X[0, 0], None, None, r"a batch is \(\.\.\., samples, features\)"),
        (X[:0], None, None, "at least one member"),
        ([], None, None, "a batch is"),
        (X[:, :1], None, None, "a variance needs at least 2"),
        (X, 6, None, "n_components=6 must be between 1 and"),
        (X, 10**9, np.ones(20), "must be between 1 and"),
        (X + 0j, None, None, "Complex data"),
        (np.ma.masked_greater(X, 1), None, None, "Member 0: Input contains NaN"),
        ([X[0], X[1, :, :4]], None, None, r"Member 1 has shape \(20, 4\)"),
        ([X[0], X[1, :2]], 3, None, "Member 1: n_components=3"),
        ([X[0], X[1, :0]], None, None, "Member 1: The input has 0 sample"),
        ([scipy.sparse.csr_array(X[0])], None, None, "Member 0 is sparse"),
        ([X[0], X[1, :9]], None, np.ones(20), "must be a list"),
        ([X[0], X[1, :9]], None, [np.ones(20)] * 2, "that member has 9 rows"),
        (X, None, np.ones(6), "one weight for each row"),
        (X, None, spoilt(4, 0), "Member 4: sample_weight adds up to 0"),
        (X, None, spoilt(4, 1 / 20), "Member 4: .* rescale"),
        (X, 2, spoilt((3, 8), -1), r"Member 3: sample_weight\[8\] is -1"),
        (X, None, spoilt((3, 8), np.nan), r"Member 3: sample_weight\[8\] is nan"),
        (X * spoilt(1, 1e-170)[..., None], None, None, "Member 1: The values are too small"),
        (X * spoilt(1, 1e170)[..., None], None, None, "Member 1: The values are too large"),
    ],
)
def test_refusals(data, k, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BatchedPCA(k).fit(data, sample_weight=weights)


def test_misuse():
    assert not hasattr(BatchedPCA(), "components_")
    with pytest.raises(ValueError, match="not fitted"):
        BatchedPCA().transform(X)
    pca = BatchedPCA(2).fit(X)
    with pytest.raises(ValueError, match=r"X has shape \(5, rows, 5\), but this model takes \(6, rows, 5\)"):
        pca.transform(X[1:])
    with pytest.raises(ValueError, match="read-only"):
        pca.components_[0] = 0
    with pytest.raises(ValueError, match="overflow"):
        BatchedPCA(2, whiten=True).fit(X.astype("f4") * 1e-30).transform(X.astype("f4") * 1e30)
    with pytest.raises(ValueError, match="BatchedPCA"):
        PCA().fit(X)
    with pytest.raises(gpupca.BudgetError, match="memory="):
        BatchedPCA(memory=100).fit(X)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((20_000, 32, 3), {}),
        ((500, 128, 32), {"n_components": 4, "scale": True, "missing": "mean"}),
        ((300, 30, 200), {"svd_solver": "full"}),
        ((3, 60_000, 12), {"n_components": 2}),
    ],
)
@pytest.mark.parametrize("kind", ["memmap", "path"])
def test_memory_stays_within_the_budget(tmp_path, shape, options, kind):
    data, memory = np.random.default_rng(0).standard_normal(shape, np.float32), 2_000_000
    np.save(tmp_path / "x.npy", data)
    source = tmp_path / "x.npy" if kind == "path" else np.load(tmp_path / "x.npy", mmap_mode="r")
    expected = BatchedPCA(**options).fit(source)
    pca, peak = peak_of(lambda: BatchedPCA(**options, memory=memory).fit(source))
    assert peak <= memory + sum(array.nbytes for array in pca._fitted.results if array is not None)
    assert peak_of(lambda: pca.transform(source, out=tmp_path / "scores.npy"))[1] <= memory
    np.testing.assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=1e-4)


def test_one_long_member_does_not_pad_the_others():
    random = np.random.default_rng(0)
    members = [random.standard_normal((n, 3)) for n in (50_000, *[10] * 2000)]
    assert peak_of(lambda: BatchedPCA().fit_transform(members))[1] < 10 * sum(x.nbytes for x in members)


def test_the_progress_bar_ends_full(capsys):
    BatchedPCA(progress=True).fit_transform(X)
    assert capsys.readouterr().err.count("100%") >= 2


def test_dask_tells_two_fits_apart():
    tokenize = pytest.importorskip("dask.base").tokenize
    first, second = (BatchedPCA(1).fit(data) for data in np.random.default_rng(0).normal(size=(2, 3, 9, 2)))
    assert tokenize(first) == tokenize(first) != tokenize(second)
