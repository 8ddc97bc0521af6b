"""An `out` that is any part of the input is refused, and nothing is lost."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from gpupca import PCA, BatchedPCA, scan
from gpupca.backends import devices
from tests.containers import STORED, need
from tests.truth import known

X = known(60, [3, 2, 1], 3) + 5
FIT = PCA(device="cpu").fit(X)


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("s").mkdir()
    for name in "s/0.npy", "s/1.npy":
        np.save(name, X)
    Path("soft.npy").symlink_to("s/1.npy")
    Path("hard.npy").hardlink_to("s/1.npy")


def delayed_file():
    return need("dask.array").from_delayed(need("dask").delayed(np.load)("s/1.npy"), X.shape, float)


FILES = {
    "folder": lambda: "s",
    "pattern": lambda: "s/*.npy",
    "home": lambda: "~/s/1.npy",
    "link": lambda: Path("soft.npy"),
    "scan": lambda: scan("s"),
    "list": lambda: [X, "s"],
    "list of scans": lambda: [X, scan("s")],
    "iterator": lambda: iter(["s/1.npy", "s/0.npy"]),
    "memmap": lambda: np.load("s/1.npy", "r")[5:],
    "view of a memmap": lambda: np.asarray(np.load("s/1.npy", "r")),
    "frame of a memmap": lambda: pd.DataFrame(np.load("s/1.npy", "r"), copy=False),
    "dask": delayed_file,
}


@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize("out", ["s/1.npy", "s/../s/1.npy", "soft.npy", "hard.npy", "memmap"])
def test_a_file(shards, form, out):
    with pytest.raises(ValueError, match="which is the input"):
        FIT.transform(FILES[form](), out=np.load("s/1.npy", "r+") if out == "memmap" else out)
    assert_array_equal(np.load("s/1.npy"), X)
    assert sorted(path.name for path in Path("s").iterdir()) == ["0.npy", "1.npy"]


def test_a_new_file_beside_the_shards_is_written(shards):
    assert_allclose(np.load(FIT.transform("s", out="s/scores.npy")), FIT.transform(np.r_[X, X]), atol=1e-12)


VIEWS = {
    "array": lambda A: A[::-1],
    "masked": lambda A: np.ma.array(A, mask=np.eye(60, 3)),
    "shards": lambda A: [A[:20].copy(), A[20:]],
    "late chunk": lambda A: iter([A[:20].copy(), A[:40]]),
    "frame": lambda A: pd.DataFrame(A, copy=False),
    "columns": lambda A: pd.DataFrame({0: A[:, 0], 1: np.arange(60), 2: A[:, 2]}, copy=False),
    "chunks of frames": lambda A: iter([pd.DataFrame(A, copy=False)]),
    "sparse": lambda A: sp.csr_array((A.ravel(), np.arange(180) % 3, np.arange(0, 181, 3))),
    "xarray": lambda A: need("xarray").DataArray(A),
    "torch": lambda A: need("torch").from_numpy(A),
}


@pytest.mark.parametrize("form", VIEWS)
@pytest.mark.parametrize("method", ["transform", "inverse_transform", "q_contributions"])
def test_memory(form, method):
    out = X.copy()
    with pytest.raises(ValueError, match="shares memory"):
        getattr(FIT, method)(VIEWS[form](out), out=out)
    assert_array_equal(out, X)


def test_other_columns_of_the_same_array_are_filled(device):
    backend = devices.choose(device, None, True)
    with backend.active():
        both = backend.asarray(np.c_[X, X])
    with pytest.raises(ValueError, match="shares memory"):
        FIT.transform(both[:, :3], out=both[:, 2:5])
    FIT.transform(both[:, :3], out=both[:, 3:])
    assert_allclose(backend.to_host(both), np.c_[X, FIT.transform(X)], atol=1e-12)


@pytest.mark.parametrize("name", ["h5py", "zarr", "pytables", "netcdf"])
def test_a_dataset(tmp_path, name):
    with ExitStack() as files:
        dataset = STORED[name](X, tmp_path, files.enter_context)
        for data in dataset, [dataset], need("dask.array").from_array(dataset):
            with pytest.raises(ValueError, match="the input"):
                FIT.transform(data, out=dataset)
        assert_array_equal(dataset[:], X)


def test_another_dataset_of_the_same_file_is_filled(tmp_path):
    with need("h5py").File(tmp_path / "x.h5", "w") as file:
        file["X"], file["scores"] = X, 0 * X
        with pytest.raises(ValueError, match="the input"):
            FIT.transform(file["X"], out=file["X"])
        assert_allclose(FIT.transform(file["X"], out=file["scores"]), FIT.transform(X), atol=1e-12)


def test_an_array_of_a_zarr_store(tmp_path):
    array = need("zarr").create_array(tmp_path / "x.zarr", name="X", data=X)
    with pytest.raises(ValueError, match="the input"):
        FIT.transform(tmp_path / "x.zarr", out=array)
    assert_array_equal(array[:], X)


@pytest.mark.parametrize("method", ["transform", "inverse_transform"])
def test_a_batch(device, tmp_path, method):
    backend, stack = devices.choose(device, None, True), X.reshape(4, 15, 3)
    apply, batch = getattr(BatchedPCA().fit(stack[:3]), method), backend.asarray(stack.copy())
    with pytest.raises(ValueError, match="shares memory"):
        apply(batch[:3], out=batch[1:])
    assert_array_equal(backend.to_host(batch), stack)
    np.save(path := tmp_path / "batch.npy", stack[:3])
    for data in tmp_path, np.load(path, "r"):
        for out in path, np.load(path, "r+"):
            with pytest.raises(ValueError, match="which is the input"):
                apply(data, out=out)
    assert_array_equal(np.load(path), stack[:3])
