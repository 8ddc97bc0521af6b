from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpupca
from gpupca.datasets import hald
from gpupca.model.file import VERSION

SAVED = Path(__file__).parents[1] / "models"


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_released_format_opens_whole(version):
    """Each file is PCA(2, scale=True, whiten=True, missing="mean") of the Hald table, with columns named a to d."""
    pca, X = gpupca.load(SAVED / f"format-{version}.npz"), hald()
    variances, axes = np.linalg.eigh(np.corrcoef(X.T))
    assert_allclose(pca.explained_variance_, [2.2357, 1.5761], atol=5e-5)
    assert_allclose(abs(pca.components_), abs(axes[:, :1:-1].T))
    assert_allclose([pca.mean_, pca.scale_], [X.mean(axis=0), X.std(axis=0, ddof=1)])
    assert_allclose(pca.model_.tail_norms, [np.linalg.norm(variances[:2], power) for power in (1, 2, 3)], rtol=1e-6)
    assert list(pca.feature_names_in_) == list("abcd")
    assert (pca.n_components, pca.scale, pca.whiten, pca.missing, pca.n_samples_) == (2, True, True, "mean", 13)
    with pytest.warns(UserWarning, match="feature names"):
        assert_allclose(np.cov(pca.transform(X).T), np.eye(2), atol=1e-9)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_released_format_of_a_batch_opens_whole(version):
    """Each file is BatchedPCA(0.95, whiten=True) of the Hald table and of twice that, reversed."""
    pca, X = gpupca.load(SAVED / f"batch-format-{version}.npz"), np.stack([hald(), 2 * hald()[::-1]])
    assert_allclose(pca.explained_variance_, np.outer([1, 4], [517.7969, 67.4964]), rtol=1e-6)
    assert_allclose(pca.components_[:, 0], [[-0.0678, -0.6785, 0.0290, 0.7309]] * 2, atol=5e-5)
    assert_allclose(pca.mean_, X.mean(axis=1))
    assert_allclose(pca.transform(X).std(axis=1, ddof=1), 1)
    assert pca.n_components == 0.95


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_trip(device, tmp_path, dtype):
    X = hald().astype(dtype)
    pca = gpupca.PCA(0.95, whiten="zca", device=device).fit(X)
    pca.save(tmp_path / "model")
    loaded = gpupca.load(tmp_path / "model").set_params(device=device)
    assert np.array_equal(loaded.transform(X), pca.transform(X))
    assert loaded.report_ == pca.report_
    assert all(array.dtype != object for array in np.load(tmp_path / "model", allow_pickle=False).values())


def test_format_1_keeps_its_limit_with_a_warning_also_when_saved_again(tmp_path):
    gpupca.load(SAVED / "format-1.npz").save(tmp_path / "again.npz")
    assert np.load(tmp_path / "again.npz")["gpupca_version"] == 2
    textbook = gpupca.PCA(2, scale=True).fit(hald()).control_limits(corrected=False)
    for path in SAVED / "format-1.npz", tmp_path / "again.npz":
        with pytest.warns(UserWarning, match="format 1.*normal rows") as caught:
            assert gpupca.load(path).control_limits() == pytest.approx(textbook)
        assert caught[0].filename == __file__


def test_format_2_holds_what_the_limit_needs():
    pca = gpupca.load(SAVED / "format-2.npz")
    assert_allclose(pca.model_.tail_variances, np.linalg.eigvalsh(np.corrcoef(hald().T))[1::-1])
    assert_allclose(pca.control_limits(), gpupca.PCA(2, scale=True).fit(hald()).control_limits())


def test_a_newer_file_is_named(tmp_path):
    np.savez(tmp_path / "new.npz", gpupca_version=VERSION + 1)
    with pytest.raises(ValueError, match=r"new\.npz has model format \d.*Upgrade"):
        gpupca.load(tmp_path / "new.npz")


def test_damage_gives_an_error_or_changes_nothing(tmp_path):
    whole, path = (SAVED / "format-1.npz").read_bytes(), tmp_path / "hurt.npz"
    expected, refused = gpupca.load(SAVED / "format-1.npz"), 0
    flips = (whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in range(0, len(whole), 5))
    for damaged in b"", whole[:-30], whole[: len(whole) // 2], *flips:
        path.write_bytes(damaged)
        try:
            pca = gpupca.load(path)
        except ValueError as error:
            assert "hurt.npz" in str(error)
            refused += 1
        else:
            assert np.array_equal(pca.components_, expected.components_) and np.array_equal(pca.scale_, expected.scale_)
    assert refused > 100


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupted(file, **arrays):
        file.write(b"half")
        raise KeyboardInterrupt

    (old := tmp_path / "model.npz").write_text("earlier")
    monkeypatch.setattr(np, "savez", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gpupca.PCA().fit(hald()).save(old)
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "earlier"
