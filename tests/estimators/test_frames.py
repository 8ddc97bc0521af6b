"""Data frames and feature names."""

import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpupca
from gpupca import PCA, BadValue, IncrementalPCA
from tests.estimators.reference import SOLVERS, Reference, close
from tests.truth import known

X = known(40, [3, 2, 1], 3) + 5
FRAME = pd.DataFrame(X, columns=["a", "b", "c"], index=range(100, 140))
LIBRARIES = {
    "pandas": lambda frame: frame,
    "arrow types": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "polars chunks": lambda frame: pl.concat([pl.from_pandas(frame[:9]), pl.from_pandas(frame[9:])], rechunk=False),
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}
every_library = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)


def mixed(rows):
    random = np.random.default_rng(0)
    values = np.c_[random.integers(0, 100, (rows, 4)), random.integers(0, 2, (rows, 2)), random.random((rows, 2))]
    values[3::11, [3, 5, 7]] = np.nan
    values[:, 6] = values[:, 6].astype(np.float32)
    kinds = ["int64", "uint8", "Int32", "Int16", "bool", "boolean", "float32", "Float64"]
    return values, pd.DataFrame(values, columns=kinds).astype(dict(zip(kinds, kinds, strict=True)))


@every_library
@pytest.mark.parametrize("rows", [50, 9000])
def test_mixed_and_nullable_columns(rows, convert, device):
    values, frame = mixed(rows)
    pca = PCA(3, missing="mean", device=device)
    close(pca.fit_transform(convert(frame)), Reference(values, 3, missing="mean").transform(values), 1e-8)
    assert pca.feature_names_in_.tolist() == list(frame) and pca.feature_names_in_.dtype == object
    with pytest.raises(BadValue, match="NaN at row 3, column 3"):
        PCA().fit(convert(frame))


@every_library
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_wide_frame(solver, convert):
    values = known(12, [3, 2, 1], 60).astype(np.float32)
    scores = PCA(2, svd_solver=solver).fit_transform(convert(pd.DataFrame(values).add_prefix("x")))
    close(scores, Reference(values, 2).transform(values), 1e-4)
    assert scores.dtype == np.float32


def test_numbers_stored_in_other_ways():
    values = np.round(X, 2)
    decimals = [Decimal(f"{value:.2f}") for value in values[:, 0]]
    frames = [
        pd.DataFrame({"a": decimals, "b": pd.Categorical(values[:, 1]), "c": pd.arrays.SparseArray(values[:, 2])}),
        pl.DataFrame({"a": decimals, "b": values[:, 1].astype(str), "c": values[:, 2]}),
    ]
    for frame in frames:
        close(PCA(2).fit_transform(frame), Reference(values, 2).transform(values), 1e-9)


@pytest.mark.parametrize("convert", [*LIBRARIES.values(), lambda frame: frame.astype({"x0": "Float64"})])
@pytest.mark.parametrize("apart", [False, True])
def test_a_frame_is_not_copied(apart, convert):
    frame = pd.DataFrame(np.random.default_rng(0).random((400_000, 8))).add_prefix("x")
    frame = convert(pd.concat([frame[name].copy() for name in frame], axis=1) if apart else frame)
    tracemalloc.start()
    PCA(2).fit(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000 * 8 * 8 / 3


@every_library
@pytest.mark.parametrize(
    "column, shown",
    [
        (["1.5"] * 2 + ["n/a"] * 38, "row 2 is 'n/a'"),
        (pd.Categorical(["red", "blue"] * 20), "row 0 is 'red'"),
        (pd.date_range("2020-01-01", periods=40), "row 0 is"),
        (pd.to_timedelta(range(40), "s"), "row 0 is"),
        ([[1.0, 2.0]] * 40, r"row 0 is \S*\[1.*2.*\]"),
    ],
)
def test_a_column_that_is_not_numbers_is_named(column, shown, convert):
    with pytest.raises(ValueError, match=f"(?s)Column 'label' holds .*{shown}.*Drop the column"):
        PCA().fit(convert(FRAME.assign(label=column)))


@pytest.mark.parametrize(
    "frame, error, message",
    [
        (FRAME.assign(z=1j), ValueError, "Complex data not supported. Column 'z'"),
        (FRAME.rename(columns={"a": 0}), TypeError, "astype"),
        (FRAME[[]], ValueError, "0 feature"),
        (FRAME[:0], ValueError, "0 sample"),
        (FRAME["a"], ValueError, "Expected 2D"),
        (pl.from_pandas(FRAME)["a"], ValueError, "Expected 2D"),
        (pl.from_pandas(FRAME).lazy(), TypeError, "collect"),
    ],
)
def test_frames_that_cannot_be_fitted(frame, error, message):
    with pytest.raises(error, match=message):
        PCA().fit(frame)


@every_library
def test_reordered_columns_raise(convert, tmp_path):
    ordered, reordered = convert(FRAME), convert(FRAME[["c", "a", "b"]])
    pca = IncrementalPCA(2).fit(ordered)
    pca.save(tmp_path / "model.npz")
    for method in (pca.transform, pca.partial_fit, pca.score, gpupca.load(tmp_path / "model.npz").transform):
        for data in (reordered, [ordered, reordered], iter([ordered, reordered])):
            with pytest.raises(ValueError, match="order"):
                method(data)
    for data in ([ordered, reordered], [X, ordered, reordered], iter([ordered, reordered])):
        with pytest.raises(ValueError, match="order"):
            PCA().fit(data)


def test_files_align_by_name(tmp_path):
    ordered, reordered = tmp_path / "ordered.csv", tmp_path / "reordered.csv"
    FRAME.to_csv(ordered, index=False), FRAME[["c", "a", "b"]].to_csv(reordered, index=False)
    PCA(2).fit([ordered, reordered]).save(tmp_path / "model.npz")
    expected = Reference(X, 2).transform(X)
    for pca in (PCA(2).fit(FRAME), PCA(2).fit([FRAME, reordered]), gpupca.load(tmp_path / "model.npz")):
        close(pca.transform(reordered), expected, 1e-9)


@pytest.mark.filterwarnings("error")
def test_names_on_one_side_only_give_a_warning():
    with pytest.warns(UserWarning, match="X has feature names, but PCA was fitted without"):
        PCA().fit(X).transform(FRAME)
    for bare in (X, X.tolist(), pd.DataFrame(X)):
        with pytest.warns(UserWarning, match="X does not have valid feature names"):
            PCA().fit(FRAME).transform(bare)
    pca = PCA().fit(FRAME).fit(pd.DataFrame(X))
    assert not hasattr(pca, "feature_names_in_") and pca.transform(X).shape == X.shape


def test_frames_come_out_only_under_set_output(tmp_path):
    pca = PCA(2)
    assert type(pca.fit_transform(FRAME)) is type(pca.transform(FRAME)) is np.ndarray
    for scores in (pca.set_output(transform="pandas").transform(FRAME), pca.fit_transform(FRAME)):
        assert list(scores) == ["pca0", "pca1"] and scores.index.equals(FRAME.index)
    close(pca.inverse_transform(scores), Reference(X, 2).reconstruction(X), 1e-9)
    close(np.load(pca.transform(FRAME, out=tmp_path / "scores.npy")), scores, 1e-12)
    assert PCA(2, whiten="zca").set_output(transform="polars").fit_transform(FRAME).columns == ["a", "b", "c"]
