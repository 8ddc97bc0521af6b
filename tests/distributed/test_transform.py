"""Models applied to Dask arrays."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

from gpupca import PCA
from gpupca.backends import cuda
from gpupca.errors import BadValue
from tests import standin
from tests.truth import known

X = known(600, [4, 3, 2, 1], 6) + 50
MODEL = PCA(3, device="cpu").fit(X)
SCORES = (X - X.mean(axis=0)) @ MODEL.components_.T


def never(chunk):
    raise AssertionError("computed too soon")


@pytest.mark.parametrize("chunks", [(200, 6), (250, 4), ((0, 1, 599), (6,))])
def test_transform_and_its_inverse(scheduler, chunks):
    scores = MODEL.transform(da.from_array(X, chunks))
    rows = MODEL.inverse_transform(scores)
    assert (type(scores), scores.shape, type(rows), rows.shape) == (da.Array, (600, 3), da.Array, (600, 6))
    np.testing.assert_allclose(scores.compute(), SCORES, atol=1e-10)
    np.testing.assert_allclose(rows.compute(), SCORES @ MODEL.components_ + X.mean(axis=0), atol=1e-10)


def test_nothing_is_computed_until_it_is_asked_for():
    lazy = da.from_array(X, 200).map_blocks(never, meta=X[:0])
    assert MODEL.inverse_transform(MODEL.transform(lazy[lazy[:, 0] > 50])).shape[1] == 6
    with pytest.raises(ValueError, match="X has 5 features, but PCA is expecting 6"):
        MODEL.transform(lazy[:, :5])


def test_fit_transform_whitens_and_keeps_float32(client):
    scores = PCA(3, whiten=True).fit_transform(da.from_array(X.astype(np.float32), 200))
    assert scores.dtype == scores.compute().dtype == np.float32
    np.testing.assert_allclose(scores.compute(), SCORES / [4, 3, 2], atol=1e-3)


def test_sparse_chunks_give_dense_scores():
    scores = MODEL.transform(da.from_array(sp.csr_array(X), (200, 4)))
    assert type(scores._meta) is np.ndarray
    np.testing.assert_allclose(scores.compute(), SCORES, atol=1e-9)


def test_chunks_on_a_device_give_scores_there():
    with standin.installed():
        gpu = cuda.open_device(0)
        scores = MODEL.transform(da.from_array(X, 300).map_blocks(gpu.asarray, meta=gpu.asarray(X[:0])))
        assert type(scores._meta) is gpu.xp.ndarray
        np.testing.assert_allclose(scores.blocks[1].compute().get(), SCORES[300:], atol=1e-10)


def test_diagnostics_are_lazy_too():
    lazy = da.from_array(X, 200)
    np.testing.assert_allclose(MODEL.hotelling_t2(lazy).compute(), ((SCORES / [4, 3, 2]) ** 2).sum(axis=1))
    assert MODEL.score(lazy) == pytest.approx(MODEL.score(X))


def test_rebuilt_rows_come_in_chunks_of_the_usual_size():
    with dask.config.set({"array.chunk-size": 4800}):
        assert MODEL.inverse_transform(da.from_array(SCORES, 200)).chunksize == (100, 6)


def test_out_is_filled(scheduler, tmp_path):
    lazy = da.from_array(X, (170, 4))
    np.testing.assert_allclose(MODEL.transform(lazy, out=np.empty((600, 3))), SCORES, atol=1e-10)
    np.testing.assert_allclose(np.load(MODEL.transform(lazy, out=tmp_path / "scores.npy")), SCORES, atol=1e-10)


def test_a_nan_is_placed(scheduler):
    holed = X.copy()
    holed[450, 2] = np.nan
    lazy = da.from_array(holed, 200)
    with pytest.raises(BadValue, match="row 450, column 2"):
        MODEL.transform(lazy).compute()
    with pytest.raises(BadValue, match="row 450, column 2"):
        MODEL.transform(lazy, out=np.empty((600, 3)))
    with pytest.raises(ValueError, match=r"In chunk 2 .* row 50, column 2"):
        MODEL.transform(lazy[lazy[:, 0] > 0]).compute()
