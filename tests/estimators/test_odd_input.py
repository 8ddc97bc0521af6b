"""Names, masks, long integers and overflow, where one container has a case of its own."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpupca
from gpupca import PCA, BatchedPCA, IncrementalPCA, matlab
from tests.containers import need
from tests.truth import known, peak_of

X = known(60, [3, 2, 1], 3)
FRAME = pd.DataFrame(X, columns=list("abc"))
FRAMES = {
    "pandas": lambda frame: frame,
    "polars": lambda frame: need("polars").from_pandas(frame),
    "arrow": lambda frame: need("pyarrow").table(frame),
    "record batch": lambda frame: need("pyarrow").record_batch(frame),
    "dask": lambda frame: need("dask.dataframe").from_pandas(frame, 2),
}
START = 1_700_000_000_000_000_000
TIMES = START + 7 * np.arange(60)


@pytest.mark.parametrize("library", FRAMES)
def test_reordered_columns_are_refused(library, tmp_path):
    right, wrong = FRAMES[library](FRAME), FRAMES[library](FRAME[list("cab")])
    pca, batch = PCA(2).fit(right), BatchedPCA(2).fit([right, right])
    batch.save(tmp_path / "batch.npz")
    assert list(pca.feature_names_in_) == list("abc")
    assert_allclose(gpupca.load(tmp_path / "batch.npz").transform([right, right])[1], pca.transform(right), atol=1e-9)
    for call in (
        lambda: pca.transform(wrong),
        lambda: pca.transform([wrong, wrong]),
        lambda: pca.transform(iter([right, wrong])),
        lambda: PCA().fit([right, wrong]),
        lambda: PCA().fit(iter([right, wrong])),
        lambda: IncrementalPCA().fit(right).partial_fit(wrong),
        lambda: BatchedPCA().fit([right, wrong]),
        lambda: BatchedPCA().fit(right).transform(wrong),
        lambda: batch.transform([wrong, wrong]),
        lambda: gpupca.load(tmp_path / "batch.npz").transform([wrong, wrong]),
    ):
        with pytest.raises(ValueError, match="order"):
            call()


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize(
    "frame",
    [
        FRAME.assign(a=TIMES),
        pd.DataFrame({"a": TIMES, "b": np.arange(60, dtype=np.uint64)}),
        pd.DataFrame({"a": pd.array([None, *TIMES[1:].tolist()], "Int64"), "b": np.arange(60)}),
        FRAME.assign(a=TIMES.astype(str)),
        FRAME.assign(a=[Decimal(time) for time in TIMES.tolist()]),
    ],
    ids=["floats", "unsigned", "missing", "text", "decimal"],
)
def test_long_integers_in_a_mixed_frame_are_refused(library, frame):
    with pytest.raises(ValueError, match=r"Column ('a'|0) holds integers such as 17"):
        PCA(missing="mean").fit(FRAMES[library](frame))


def test_long_integers_beside_floats_in_lists_are_refused():
    whole = np.c_[TIMES, TIMES, TIMES]
    for pca, data in (PCA(), [[time, 0.5] for time in TIMES.tolist()]), (PCA(), [whole, X]), (BatchedPCA(), [whole, X]):
        with pytest.raises(ValueError, match=r"(Column|Shard) 0 holds integers"):
            pca.fit(data)


@pytest.mark.parametrize("step", [10**9, 10**14 + 1], ids=["exact", "far apart"])
def test_long_integers_that_lose_nothing_of_weight_are_fitted(step):
    frame, counted = FRAME.assign(a=START + step * np.arange(60)), FRAME.assign(a=np.arange(60))
    pca = PCA(scale=True).fit(frame)
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(counted.corr())[::-1])
    assert_allclose(pca.transform(frame[5:6]), PCA(scale=True).fit_transform(counted)[5:6], atol=1e-6)


def test_masked_integers():
    counts = np.ma.masked_equal(np.arange(60).reshape(20, 3) ** 2 % 7, 2)
    expected = np.linalg.eigvalsh(np.cov(np.where(counts.mask, counts.mean(axis=0), counts.data).T))[::-1]
    for data in counts, list(counts), counts.astype(object):
        assert_allclose(PCA(missing="mean").fit(data).explained_variance_, expected)
    assert_allclose(BatchedPCA(missing="mean").fit([[counts]]).explained_variance_, [[expected]])


@pytest.mark.parametrize("always_mask", [True, False])
def test_a_packed_netcdf_variable(tmp_path, always_mask):
    values = np.ma.array(X.round(2), mask=np.eye(60, 3))
    with need("netCDF4").Dataset(tmp_path / "x.nc", "w") as file:
        axes = file.createDimension("time", 60), file.createDimension("place", 3)
        variable = file.createVariable("X", "i2", axes, fill_value=-9999)
        variable.scale_factor = 0.01
        variable[:] = values
        variable.set_always_mask(always_mask)
        pca = PCA(missing="drop").fit(variable)
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(values[3:].T))[::-1])


@pytest.mark.parametrize("kind", [PCA, BatchedPCA])
def test_masked_weights_and_divisors_are_refused(kind):
    with pytest.raises(ValueError, match=r"sample_weight\[4\] is nan"):
        kind().fit(X, sample_weight=np.ma.masked_equal(np.arange(60), 4))
    with pytest.raises(ValueError, match=r"scale\[1\] is nan"):
        kind(scale=np.ma.masked_equal([1, 2, 3], 2)).fit(X)


@pytest.mark.parametrize("kind", [PCA, BatchedPCA])
def test_results_that_overflow_their_array_are_refused(kind, device):
    pca = kind(1, scale=True, device=device).fit((X * 100).astype(np.float32))
    with pytest.raises(ValueError, match="overflow float32"):
        pca.inverse_transform(np.full((1, 1), 3e38, np.float32))
    with pytest.raises(ValueError, match="overflow float16"):
        pca.transform(X * 1e9, out=np.empty((60, 1), np.float16))


@pytest.mark.parametrize("last", [0, np.nan])
def test_matlab_scores_that_overflow_are_refused(last):
    with pytest.raises(ValueError, match="overflow float32"):
        matlab.pca(np.float32([[3e38, 3e38], [-3e38, -3e38], [0, last]]))


def test_wide_rows_and_streams_that_overflow_are_refused(tmp_path):
    wide = np.asfortranarray(known(8, [3, 2, 1], 200_000), np.float32)
    with pytest.raises(ValueError, match="overflow float32"):
        PCA(2).fit(wide).set_params(memory="8MB").transform(np.sign(wide) * np.float32(3e38))
    with pytest.raises(ValueError, match="overflow float32"):
        PCA().fit(X.astype(np.float32)).transform(iter([X * 1e50]), out=tmp_path / "scores.npy")


@pytest.mark.parametrize("rows", [1000, 100_000])
def test_an_iterators_scores_are_held_once(rows):
    pca, chunk = PCA(memory="2MB", device="cpu").fit(X), np.resize(X, (rows, 3))
    scores, peak = peak_of(lambda: pca.transform(chunk for _ in range(500_000 // rows)))
    assert peak < 2e6 + scores.nbytes
    assert_allclose(scores[-rows:], chunk @ pca.components_.T, atol=1e-9)


def test_a_long_text_file_where_a_matrix_is_needed(tmp_path):
    tall = known(2100, [3, 2, 1], 3)
    pd.DataFrame(tall, columns=list("abc")).to_csv(path := tmp_path / "tall.csv", index=False)
    assert_allclose(matlab.pca(path).latent, [9, 4, 1])
    assert_allclose(matlab.pcares(path, 3).reconstructed, tall, atol=1e-9)
    for data in [path, tall], iter([path, path]):
        assert_allclose(PCA().fit(data).explained_variance_, np.array([9, 4, 1]) * 4198 / 4199)
