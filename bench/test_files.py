"""Fits straight from a file, beside reading it with its own library and fitting it in memory; and start-up."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import gpupca
from bench.conftest import OURS
from bench.data import exact_pairs, made_up, promise_error

K = 10


def write_csv(path, X):
    pyarrow.csv.write_csv(pa.table(list(X.T), names=[f"x{j}" for j in range(X.shape[1])]), path)


def write_wide_csv(path, X):
    np.savetxt(path, X, "%.6g", ",", header=",".join(f"x{j}" for j in range(X.shape[1])), comments="")


def write_shards(path, X):
    path.mkdir()
    for index, part in enumerate(np.array_split(X, 8)):
        lists = pa.FixedSizeListArray.from_arrays(part.ravel(), X.shape[1]).cast(pa.list_(pa.float32()))
        pq.write_table(pa.table({"embedding": lists}), path / f"part-{index}.parquet", use_dictionary=False)


def read_shards(path):
    column = pq.read_table(path)["embedding"]
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)


def write_columns(path, X):
    pd.DataFrame(X).rename(columns="x{}".format).to_parquet(path)


def write_hdf5(path, X, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=X, **storage)


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["X"][:]


# name: the shape, how the file is written, and how its library reads it
FILES = {
    "tall.csv": ((1_600_000, 64), write_csv, lambda path: pd.read_csv(path).to_numpy()),
    "wide.csv": ((50, 200_000), write_wide_csv, lambda path: np.loadtxt(path, delimiter=",", skiprows=1)),
    "shards": ((400_000, 384), write_shards, read_shards),
    "columns.parquet": ((2_000_000, 64), write_columns, lambda path: pd.read_parquet(path).to_numpy()),
    "plain.h5": ((400_000, 384), write_hdf5, read_hdf5),
    "gzip.h5": ((100_000, 384), lambda p, X: write_hdf5(p, X, chunks=(1000, 384), compression=1), read_hdf5),
}


@pytest.fixture(scope="module", params=FILES)
def file(request, tmp_path_factory):
    (shape, write, read), folder = FILES[request.param], tmp_path_factory.mktemp("files")
    write(folder / request.param, made_up(*shape))
    yield folder / request.param, read
    shutil.rmtree(folder)


@pytest.mark.parametrize("job", ["fit the file", "read the file", "fit in memory"])
def test_time(benchmark, file, job):
    path, read = file
    benchmark.group = path.name
    if job == "read the file":
        assert benchmark.pedantic(read, (path,), rounds=2).shape == FILES[path.name][0]
        return
    X = read(path)
    exact, data = exact_pairs(X, 2 * K), X if job == "fit in memory" else path
    del X
    pca = benchmark.pedantic(lambda: gpupca.PCA(K, device="cpu").fit(data), rounds=2)
    assert promise_error(pca.explained_variance_, pca.components_, exact) < 1e-4


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_memory(file, capsys):
    # A child's ru_maxrss starts from its parent's, so the child reports its own high-water mark.
    code = "from gpupca.cli import main; main(standalone_mode=False); print(open('/proc/self/status').read())"
    path, _ = file
    flags = ["-k", str(K), "--memory", "64MB", "--device", "cpu", "--scores", path.with_name("scores.npy")]
    printed = subprocess.run(
        [sys.executable, "-c", code, "fit", path, *flags], capture_output=True, text=True, check=True
    )
    peak = int(re.search(r"VmHWM:\s*(\d+)", printed.stdout)[1]) * 1024
    with capsys.disabled():
        print(f"\n{path.name}: peak {peak / 1e6:.0f} MB with --memory 64MB")
    assert peak < 64e6 + 250e6 + 8 * (K + 2) * FILES[path.name][0][1]


COMMANDS = {
    OURS: ["-m", "gpupca", "fit"],
    "a script with scikit-learn": [
        "-c",
        "import sys, numpy; from sklearn.decomposition import PCA; "
        "print(PCA(0.95).fit(numpy.load(sys.argv[1])).explained_variance_)",
    ],
}


@pytest.mark.parametrize("contender", COMMANDS)
def test_start_up(race, tmp_path, contender):
    np.save(tmp_path / "small.npy", made_up(150, 4, np.float64))
    command = [sys.executable, *COMMANDS[contender], tmp_path / "small.npy"]
    race("a small .npy, whole process", contender, lambda: subprocess.run(command, capture_output=True, check=True))
