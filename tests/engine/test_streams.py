import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from gpupca import PCA, IncrementalPCA
from gpupca.solvers import covariance
from tests.truth import assert_promise, known


def in_batches(pca, X, size):
    for start in range(0, X.shape[0], size):
        pca.partial_fit(X[start : start + size])
    return pca


def test_nothing_is_lost_to_an_early_truncation(device):
    X = np.vstack([np.tile([[2, 0], [-2, 0]], (5, 1)), np.tile([[0, 1], [0, -1]], (95, 1))])
    pca = in_batches(IncrementalPCA(1, memory=6000, device=device), X, 10)
    assert_allclose(pca.components_, [[0, 1]], atol=1e-12)
    assert_allclose(pca.explained_variance_, 190 / 199)


@pytest.mark.parametrize("size", [1, 10])
@pytest.mark.parametrize("memory", [None, 12_000])
def test_small_and_empty_batches(device, size, memory):
    X = known(101, [3, 2, 1, 0.5], 4) + 7
    assert_promise(in_batches(PCA(3, memory=memory, device=device).partial_fit(X[:0]), X, size), X)


def test_uneven_merge(device):
    pca = PCA(memory=2000, device=device).partial_fit(np.zeros((10, 1))).partial_fit(np.full((90, 1), 10))
    assert_allclose([pca.mean_[0], pca.explained_variance_[0]], [9, 100 / 11])


@pytest.mark.parametrize("shape", [(3000, 5), (60, 4000)])
def test_a_generator_may_refill_one_array(device, shape):
    X = known(shape[0], [3, 2, 1], shape[1])

    def refilled():
        buffer = np.empty((20, shape[1]))
        for part in np.split(X, len(X) // 20):
            buffer[:] = part
            yield buffer

    assert_promise(PCA(3, device=device).fit(refilled()), X)


@pytest.mark.parametrize(("dtype", "decades"), [("f4", 0.5), ("f4", 3), ("f4", 6), ("f8", 2), ("f8", 11)])
@pytest.mark.parametrize("k", [None, 3, 0.9])
@pytest.mark.parametrize("scale", [False, True])
def test_each_chunk_is_judged_while_in_hand(device, dtype, decades, k, scale):
    X = known(6000, np.logspace(0, -decades, 12), 12)
    X[:1500] = np.random.default_rng(1).standard_normal((1500, 12)) * 10**-decades  # a harmless start
    X = X.astype(dtype)
    pca = PCA(k, scale=scale, memory="200KB", device=device).fit(iter(np.split(X, 12)))
    assert pca.report_.passes == 1
    assert_promise(pca, X, scale=scale)


def test_usual_streams_stay_on_the_fast_rung():
    X = (known(60_000, np.arange(1, 40) ** -0.5, 64) + 3).astype(np.float32)  # of rank 39, like many embeddings
    pca = in_batches(PCA(8, device="cpu"), X, 20_000)
    assert pca.report_.precision == "float32"
    assert_promise(pca, X)


def test_the_eigenproblem_is_solved_once_when_first_read(monkeypatch):
    solved, solve = [], covariance.eigendecompose
    monkeypatch.setattr(covariance, "eigendecompose", lambda *arguments: solved.append(1) or solve(*arguments))
    X = known(5000, [3, 2, 1], 3)
    pca = in_batches(PCA(2, memory="50KB"), X, 500)
    assert not solved
    assert pca.transform(X).shape == (5000, len(pca.components_))
    assert solved == [1]


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_a_wide_stream_is_spooled_and_leaves_no_file(device, tmp_path, monkeypatch, form):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    X = known(120, [3, 2, 1], 6000) + 1
    pca = in_batches(PCA(3, memory="5MB", device=device), form(X), 7)
    assert pca._fitted.rows.spool is not None
    assert_promise(pca, X)
    assert_promise(pickle.loads(pickle.dumps(pca)).partial_fit(X), np.vstack([X, X]))
    assert not list(tmp_path.iterdir())


def test_fit_transform_of_an_iterator(device):
    X = known(3000, [3, 2, 1], 5)
    scores = PCA(2, memory="100KB", device=device).fit_transform(iter(np.split(X, 30)))
    assert_allclose(scores, PCA(2, device="cpu").fit_transform(X), atol=1e-9)


def failing(X, error):
    yield X[:2000]
    raise error


@pytest.mark.parametrize(
    ("chunk", "error"),
    [
        (lambda X: X[:, :2], ValueError),
        (lambda X: np.vstack([X, [[np.nan, 0, 0]]]), ValueError),
        (lambda X: np.full((1, 3), np.inf), ValueError),
        (lambda X: iter([X, X[:, :2]]), ValueError),
        (lambda X: failing(X, OSError("the network went away")), OSError),
        (lambda X: failing(X, KeyboardInterrupt()), KeyboardInterrupt),
    ],
)
def test_a_failure_leaves_the_state_as_it_was(device, chunk, error):
    X = known(5000, [3, 2, 1], 3)
    pca = PCA(memory="50KB", device=device).partial_fit(X[:3000]).partial_fit(X[3000:3010])
    with pytest.raises(error):
        pca.partial_fit(chunk(X + 100))
    assert_promise(pca.partial_fit(X[3010:]), X)


@pytest.mark.parametrize("order", [1, -1])
def test_chunks_of_mixed_dtypes_lose_no_variance(device, order):
    parts = [(known(3000, [1, 1], 2) * [1, 0] + [0, 1e8]).astype("f4"), known(3000, [1, 1], 2) * [1, 5] + [0, 1e8]]
    pca = PCA(whiten=True, memory="100KB", device=device).fit(iter(parts[::order]))
    assert_promise(pca, np.vstack(parts), tol=1e-4)
    assert_allclose(pca.transform(np.vstack(parts)).std(axis=0, ddof=1), 1, rtol=1e-4)


def test_pairs_from_a_data_loader_are_named():
    with pytest.raises(ValueError, match="Yield X alone"):
        PCA().fit(iter([(np.ones((10, 4)), np.ones(10))]))
