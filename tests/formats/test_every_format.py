"""Inputs on which PCA goes wrong, and bad ones, in each format."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpupca import PCA, BadValue
from gpupca.io import matrices, scan, scanning
from gpupca.sources.csr import dense
from gpupca.transform import after_fit
from tests.formats.reading import labels, read
from tests.formats.saving import FORMATS, save
from tests.truth import assert_promise, known

X = known(2_100, [9, 5, 3, 2], 4)
TICKS = np.random.default_rng(0).integers(1, 900, (2_100, 3))
TIMES = TICKS + np.array([1_700_000_000_000_000_001, 0, 0])


@pytest.fixture(params=FORMATS)
def saved(request, tmp_path, monkeypatch):
    """It saves a matrix, which is then read as a large one is."""
    for module in scanning, matrices:
        monkeypatch.setattr(module, "CHUNK_CELLS", 4_096)
    monkeypatch.setattr(scanning, "HELD_BYTES", 0)
    return lambda X, prefix="": save(tmp_path, request.param, X, prefix)


@pytest.mark.parametrize(
    "matrix",
    [X + 1e7, X * 1e-19, X * [1e4, 1, 1e-4, 1], np.c_[X, X[:, 0] + X[:, 1]], np.c_[X, np.full(len(X), 0.1)]],
    ids=["large mean", "tiny unit", "mixed units", "dependent column", "constant column"],
)
def test_hard_matrices_keep_the_promise(saved, matrix):
    assert_promise(PCA(device="cpu").fit(saved(matrix)), matrix)


def test_scores_line_up_with_rows_that_have_missing_values(saved):
    gappy = X.copy()
    gappy[5, 1] = gappy[2_050] = np.nan
    filled = np.where(np.isnan(gappy), np.nanmean(gappy, axis=0), gappy)
    pca = PCA(2, missing="mean", device="cpu")
    scores = pca.fit_transform(saved(gappy))
    assert_promise(pca, filled)
    assert_allclose(scores, (filled - filled.mean(axis=0)) @ pca.components_.T, atol=1e-9)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_bad_value_is_placed(saved, value):
    spoilt = X.copy()
    spoilt[2_050, 2] = value
    with pytest.raises(BadValue, match=f"row {len(X) + 2_050}, column 2"):
        PCA(2, device="cpu").fit([saved(X, "1"), saved(spoilt, "2")])


def test_shards_of_another_width_are_refused(saved):
    with pytest.raises(ValueError, match=r"2\w+\.\w+.* has (3 columns|no column)"):
        PCA(2).fit([saved(X, "1"), saved(X[:, :3], "2")])


def test_a_mask_chooses_columns(saved):
    path, mask = saved(X), np.array([False, True, False, True])
    assert_array_equal(read(path, columns=mask), X[:, mask])
    assert_array_equal(read(path, drop=mask), X[:, ~mask])


def test_a_pattern_reads_each_file_once(saved, tmp_path):
    (tmp_path / "deep").mkdir()
    saved(X[:9], "deep/")
    saved(X[9:20], "z")
    assert_array_equal(read(tmp_path / "**" / "*"), X[:20])


def test_long_integers_keep_their_digits(saved):
    path = saved(TIMES)
    try:
        pca = PCA(device="cpu")
        scores = pca.fit_transform(path)
    except ValueError as error:
        assert path.name.startswith(("cs", "sparse")) and "float64" in str(
            error
        )  # Sparse products have no room for them.
    else:
        assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(TICKS.T))[::-1], rtol=1e-8)
        assert_allclose(np.diff(scores, axis=0), np.diff(TICKS, axis=0) @ pca.components_.T, atol=1e-8)


def test_long_integers_beside_a_shard_of_floats_are_refused(saved):
    paths = [saved(TIMES, "1"), saved(np.c_[TIMES[:, 0] // 1024 * 1024, X[:, :2]], "2")]
    with pytest.raises(ValueError, match="float64"):
        PCA(device="cpu").fit(paths)


@pytest.mark.parametrize("how", ["replaced", "rewritten"])
def test_a_file_that_changes_is_not_mixed_with_the_old_one(saved, how):
    path, other = saved(X), saved(X[::-1] + 5, "new")
    for file in [path, *path.rglob("*")]:
        os.utime(file, (0, 0))  # A clock may not tick between two writes.
    found = scan(path)
    chunks = matrices.chunks_of(found.matrix())
    pieces = [next(chunks)]
    if how == "rewritten":
        saved(X[::-1] + 5)
    else:
        path.rename(path.with_name("old"))
        other.rename(path)
    try:
        pieces += chunks
    except ValueError as error:
        assert f"{path.name} has changed" in str(error)
    else:
        assert_array_equal(np.vstack([dense(piece) for piece in pieces]), X)


def test_a_file_replaced_between_the_fit_and_its_scores(tmp_path, monkeypatch):
    path, other = save(tmp_path, "a.npy", X), save(tmp_path, "a.npy", X + 5, "new")
    apply = after_fit.apply
    monkeypatch.setattr(after_fit, "apply", lambda *given: other.replace(path) and apply(*given))
    with pytest.raises(ValueError, match="has changed"):
        PCA(2, device="cpu").fit_transform(path)


def test_labels_are_not_taken_from_another_file(tmp_path):
    np.savez(tmp_path / "a.npz", X=X, y=np.arange(len(X)))
    found = scan(tmp_path / "a.npz")
    np.savez(tmp_path / "b.npz", X=X, y=-np.arange(len(X)))
    (tmp_path / "b.npz").replace(tmp_path / "a.npz")
    with pytest.raises(ValueError, match="has changed"):
        labels(found)
