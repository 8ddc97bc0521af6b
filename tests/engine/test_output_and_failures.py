"""Streamed output, and failures that must leave nothing behind."""

import errno
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

from gpupca import PCA
from gpupca.backends.cpu.threads import BLAS
from gpupca.sources.npy import NpySink, NpySource
from tests.truth import known

X = known(40_000, [3, 2, 1], 70) + 1


@pytest.fixture(autouse=True)
def nothing_leaks():
    def state():
        return threading.active_count(), [blas["num_threads"] for blas in threadpool_info()]

    before = state()
    yield
    assert state() == before


class Failing:
    """A dataset whose reads fail from some row on."""

    shape, dtype = X.shape, X.dtype

    def __init__(self, row, error):
        self.row, self.error, self.rows_read = row, error, 0

    def __getitem__(self, key):
        if key[0].start <= self.row < key[0].stop:
            raise self.error
        self.rows_read += key[0].stop - key[0].start
        return X[key]


@pytest.mark.parametrize("form", [np.asarray, lambda rows: iter(np.array_split(rows, 7))])
def test_out_as_an_array_or_a_file(device, tmp_path, form):
    pca = PCA(3, device=device, memory="2MB").fit(X)
    expected, array = (X - X.mean(axis=0)) @ pca.components_.T, np.empty((len(X), 3))
    assert pca.transform(form(X), out=array) is array
    assert_allclose(array, expected, atol=1e-10)
    assert_allclose(np.load(pca.transform(form(X), out=tmp_path / "scores.npy")), expected, atol=1e-10)
    assert_allclose(np.load(pca.inverse_transform(form(expected), out=tmp_path / "back.npy")), X, atol=1e-10)
    for rows in len(X) - 1, len(X) + 1:
        with pytest.raises(ValueError, match="out "):
            pca.transform(form(X), out=np.empty((rows, 3)))


def test_out_never_replaces_the_input(tmp_path):
    np.save(path := tmp_path / "x.npy", X[:100])
    for data in path, np.load(path, "r"):
        with pytest.raises(ValueError, match="is the input"):
            PCA(3).fit(X).transform(data, out=path)
    assert np.array_equal(np.load(path), X[:100])
    with pytest.raises(ValueError, match="shares memory"):
        PCA().fit(X).transform(X, out=X)


@pytest.mark.parametrize("error", [OSError("lost the disk"), KeyboardInterrupt()])
@pytest.mark.parametrize("row", [900, 20_900])
def test_a_failed_read_ends_promptly_and_keeps_the_old_file(device, tmp_path, error, row):
    pca, old = PCA(3, device=device, memory="1MB").fit(X), tmp_path / "scores.npy"
    old.write_text("earlier")
    for call in pca.fit, lambda data: pca.transform(data, out=old):
        data = Failing(row, error)
        with pytest.raises(type(error)):
            call(data)
        assert data.rows_read < row + len(X) / 4
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "earlier"


def test_a_full_disk(device, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(NpySink, "__setitem__", full)
    with pytest.raises(OSError, match=r"Cannot write .*scores.npy: No space"):
        PCA(3, device=device).fit(X).transform(X, out=tmp_path / "scores.npy")
    assert not list(tmp_path.iterdir())


def test_a_truncated_file(device, tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    opened = NpySource(path)
    os.truncate(path, path.stat().st_size - 8)
    for data in path, opened:
        with pytest.raises(ValueError, match=r"x\.npy .*truncated"):
            PCA(3, device=device).fit(data)


def test_progress_only_on_request(capsys):
    PCA(3).fit_transform(X)
    assert not capsys.readouterr().err
    PCA(3, progress=True).fit_transform(X)
    shown = capsys.readouterr().err
    assert "fit: 100%" in shown and "transform: 100%" in shown and "B/s" in shown


def test_concurrent_fits():
    with ThreadPoolExecutor(4) as pool:
        for pca in pool.map(lambda _: PCA(3).fit(X), range(12)):
            assert_allclose(pca.explained_variance_, [9, 4, 1])


def _cores_and_variances(_):
    return BLAS.cores(), PCA(3, device="cpu").fit(X).explained_variance_


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_fit_gets_its_cores_back():
    cores = BLAS.cores()
    with BLAS.limit(1), multiprocessing.get_context("fork").Pool(1) as pool:
        ((seen, variances),) = pool.map(_cores_and_variances, [0])
    assert seen == cores
    assert_allclose(variances, [9, 4, 1])


def test_importing_loads_nothing_heavy():
    code = "import sys, gpupca, gpupca.transform.run; print(*sorted({name.split('.')[0] for name in sys.modules}))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in loaded
    assert not {"sklearn", "cupy", "pandas", "dask", "matplotlib", "scipy"} & set(loaded)
