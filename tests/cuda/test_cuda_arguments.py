"""Every argument that takes an array takes one on any GPU, and every method works on data there."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import gpupca
from gpupca import PCA, BatchedPCA, IncrementalPCA, matlab, plot
from gpupca.backends import cuda
from tests.standin import installed
from tests.truth import known

X = known(60, [5, 4, 3, 2, 1], 5) + 3
BATCH = X.reshape(3, 20, 5)
DIVISORS, WEIGHTS = np.arange(1.0, 6), np.arange(60) % 3 + 1.0
COMPONENTS = np.linalg.svd(X - X.mean(axis=0))[2][:2]
COMPONENTS *= np.sign(COMPONENTS[[0, 1], abs(COMPONENTS).argmax(axis=1)])[:, None]
SCORES = (X - X.mean(axis=0)) @ COMPONENTS.T
METHODS = ["transform", "score_samples", "hotelling_t2", "squared_residual", "t2_contributions", "q_contributions"]


class Gpu:
    """It is never the current one during a test, unless it is GPU 0."""

    def __init__(self, index):
        self.index, self.backend = index, cuda.open_device(index)

    def put(self, array):
        with self.backend.active():
            return self.backend.asarray(array)

    def get(self, array):
        assert array.device.id == self.index
        return array.get()


@pytest.fixture(params=["standin0", "standin1", "gpu0", "gpu1"])
def on(request):
    real, index = request.param.startswith("gpu"), int(request.param[-1])
    if real and cuda.count() <= index:
        pytest.skip("no such GPU")
    with nullcontext() if real else installed(gpus=2):
        yield Gpu(index)


@pytest.mark.parametrize("device", ["auto", "cpu", "cuda:0"])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_every_method(on, form, device):
    data, host = on.put(form(X)), PCA(2, missing="drop", device="cpu").fit(X)
    pca = PCA(2, missing="drop", device=device)
    assert_allclose(on.get(pca.fit_transform(data)), SCORES, atol=1e-9)
    for method in METHODS:
        assert_allclose(on.get(getattr(pca, method)(data)), getattr(host, method)(X), atol=1e-9)
    assert_allclose(on.get(pca.inverse_transform(on.put(SCORES))), SCORES @ COMPONENTS + X.mean(axis=0))
    assert_allclose(pca.score(data), host.score(X))
    assert_allclose(pca.control_limits(0.5, data), host.control_limits(0.5, X))


@pytest.mark.parametrize("kind", [PCA, IncrementalPCA])
def test_rows_shards_and_chunks(on, kind):
    shards = [on.put(X[:25]), on.put(X[25:])]
    for data in shards, iter(shards), [on.put(row) for row in X]:
        assert_allclose(kind(2).fit(data).components_, COMPONENTS, atol=1e-9)
    assert_allclose(kind(2).partial_fit(shards[0]).partial_fit(shards[1]).components_, COMPONENTS, atol=1e-9)


@pytest.mark.parametrize(("whiten", "width"), [(False, 0), ("zca", 5)])
def test_no_components(on, whiten, width):
    assert_allclose(on.get(PCA(0, whiten=whiten).fit_transform(on.put(X))), np.zeros((60, width)))


@pytest.mark.parametrize("device", ["auto", "cpu", "cuda:0"])
@pytest.mark.parametrize("form", ["host", "device 0", "stream", "sparse", "dask"])
def test_out_on_a_device(on, form, device):
    data = {"device 0": Gpu(0).put(X), "stream": iter(np.split(X, 3)), "sparse": sp.csr_array(X)}.get(form, X)
    if form == "dask":
        data = pytest.importorskip("dask.array").from_array(X, (20, 5))
    out = on.put(np.zeros((60, 2)))
    assert PCA(2, device=device).fit(X).transform(data, out=out) is out
    assert_allclose(on.get(out), SCORES, atol=1e-9)


def test_out_on_the_host(on, tmp_path):
    pca, data = PCA(2).fit(X), on.put(X)
    assert_allclose(pca.transform(data, out=np.zeros((60, 2))), SCORES, atol=1e-9)
    assert_allclose(np.load(pca.transform(data, out=tmp_path / "scores.npy")), SCORES, atol=1e-9)


@pytest.mark.parametrize("kind", [PCA, IncrementalPCA])
def test_divisors_and_weights(on, kind, tmp_path):
    expected = np.linalg.eigvalsh(np.cov((X / DIVISORS).T, fweights=WEIGHTS))[::-1]
    for data in X, Gpu(0).put(X):
        pca = kind(scale=on.put(DIVISORS)).fit(data, sample_weight=on.put(WEIGHTS))
        assert_allclose(pca.explained_variance_, expected)
    pca.keep(2).save(tmp_path / "model.npz")
    assert_allclose(gpupca.load(tmp_path / "model.npz").scale_, DIVISORS)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output(on, library):
    pytest.importorskip(library)
    pca = PCA(2).set_output(transform=library)
    for frame in pca.fit_transform(on.put(X)), pca.transform(on.put(X)):
        assert list(frame.columns) == ["pca0", "pca1"]
        assert_allclose(frame.to_numpy(), SCORES, atol=1e-9)


@pytest.mark.parametrize("device", ["auto", "cpu", "cuda:0"])
def test_a_batch(on, device, tmp_path):
    weights = WEIGHTS.reshape(3, 20)
    expected = np.stack([PCA(2, scale=DIVISORS).fit_transform(x, None, w) for x, w in zip(BATCH, weights, strict=True)])
    for data in BATCH, Gpu(0).put(BATCH), on.put(BATCH):
        pca = BatchedPCA(2, scale=on.put(DIVISORS), device=device).fit(data, sample_weight=on.put(weights))
        assert_allclose(on.get(pca.transform(data, out=on.put(np.zeros((3, 20, 2))))), expected, atol=1e-9)
        assert_allclose(on.get(pca.transform(on.put(BATCH))), expected, atol=1e-9)
        assert_allclose(pca.transform(BATCH), expected, atol=1e-9)
        pca.save(tmp_path / "batch.npz")
        assert_allclose(gpupca.load(tmp_path / "batch.npz").scale_, [DIVISORS] * 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda put: matlab.pca(put(X), Weights=put(WEIGHTS), VariableWeights=put(DIVISORS)),
        lambda put: matlab.pca(put(np.where(np.eye(60, 5), np.nan, X)), Rows="pairwise"),
        lambda put: matlab.princomp(put(X)),
        lambda put: matlab.pcacov(put(np.cov(X.T))),
        lambda put: matlab.pcares(put(X), 2),
        lambda put: matlab.newpca(put(X.T)),
    ],
)
def test_matlab(on, call):
    for found, expected in zip(call(on.put), call(np.asarray), strict=True):
        assert_allclose(found, expected, atol=1e-9)


def test_figures(on):
    pca = PCA(2).fit(X)
    ax = plot.scores(pca, X, on.put(np.arange(60) % 2), names=on.put(np.arange(60)), ax=Figure().subplots())
    assert {text.get_text() for text in ax.texts} == set(map(str, range(60)))
    for draw in plot.scores, plot.biplot, plot.t2_chart, plot.q_chart:
        found, expected = (draw(pca, data, ax=Figure().subplots()) for data in (on.put(X), X))
        assert_allclose(found.dataLim.bounds, expected.dataLim.bounds)


class Exported:
    """As a Numba array: it has the interface, and nothing else."""

    def __init__(self, array):
        if not hasattr(array, "__cuda_array_interface__"):
            pytest.skip("the stand-in has no __cuda_array_interface__")
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def test_the_cuda_array_interface(on):
    pca, data, out = PCA(2), Exported(on.put(X)), Exported(on.put(np.zeros((60, 2))))
    assert_allclose(on.get(pca.fit_transform(data, sample_weight=Exported(on.put(np.ones(60))))), SCORES, atol=1e-9)
    assert pca.report_.device == f"cuda:{on.index}"
    assert pca.transform(X, out=out) is out
    assert_allclose(on.get(out.array), SCORES, atol=1e-9)
    assert_allclose(on.get(BatchedPCA(2).fit_transform(Exported(on.put(X[None])))), [SCORES], atol=1e-9)


class CudfFrame:
    """As much of a cuDF frame as is used."""

    def __init__(self, frame, on):
        self._frame, self._on, self.columns, self.shape = frame, on, frame.columns, frame.shape

    def to_cupy(self, dtype=None, na_value=None):
        if na_value is None and self._frame.isna().any(axis=None):
            raise ValueError("Column must have no nulls.")
        return self._on.put(self._frame.to_numpy(dtype))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a host NumPy array is not allowed.")


def test_cudf(on, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudf", SimpleNamespace(DataFrame=CudfFrame))
    frame, pca = pd.DataFrame(X, columns=list("abcde")), PCA(2, missing="drop")
    assert_allclose(on.get(pca.fit_transform(CudfFrame(frame, on))), SCORES, atol=1e-9)
    assert (list(pca.feature_names_in_), pca.report_.device) == (list("abcde"), f"cuda:{on.index}")
    assert_allclose(on.get(pca.transform(CudfFrame(frame.reindex(range(61)), on))), [*SCORES, [np.nan] * 2], atol=1e-9)
    with pytest.raises(ValueError, match="order"):
        pca.transform(CudfFrame(frame[list("bacde")], on))


def test_tensors_are_allocated_by_pytorch(monkeypatch):
    torch, fits = pytest.importorskip("torch"), [PCA(2).fit(X), BatchedPCA(2).fit(X)]
    monkeypatch.delattr(torch, "from_dlpack")  # It would only borrow the memory.
    for place in ["cpu"] + ["cuda"] * bool(torch.cuda.is_available() and cuda.count()):
        data = torch.tensor(X, device=place)
        for scores in (pca.transform(data) for pca in fits):
            assert scores.device == data.device
            assert_allclose(scores.cpu(), SCORES, atol=1e-9)


def test_a_tensor_of_divisors_is_read_at_each_fit():
    divisors = pytest.importorskip("torch").ones(5)
    pca = PCA(scale=divisors).fit(X)
    divisors *= 2
    assert_allclose(pca.fit(X).scale_, 2)
