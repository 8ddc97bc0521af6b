"""--scheduler, with the workers reading and writing the files."""

import json
import shlex
import socket
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from distributed import get_client

import gpupca
from gpupca.cli import cluster as remote
from gpupca.cli import main
from gpupca.options import Options
from gpupca.sources.npy import BytesSource
from tests.truth import assert_promise, known

X = known(900, [5, 3, 2, 1], 6) + 20
NAMES = list("abcdef")


@pytest.fixture
def run(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The workers' folder is another.

    def run(line, scheduler=cluster.scheduler_address, fails=False):
        with dask.config.set({"array.chunk-size": 20_000}):
            result = CliRunner().invoke(main, [*shlex.split(line), "--scheduler", scheduler], catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return result

    return run


def npy_shards(values):
    Path("data").mkdir()
    for index, part in enumerate(np.split(values, [len(values) // 9, len(values) // 9, len(values) // 2])):
        np.save(f"data/{index}.npy", part)
    return "data"


def zarr_array(values):
    pytest.importorskip("zarr").create_array("data.zarr", data=values, chunks=(64, 3))
    return "data.zarr"


def hdf5(values):
    with pytest.importorskip("h5py").File("data.h5", "w") as file:
        file["X"] = values
    return "data.h5"


def sparse_archive(values):
    sp.save_npz("data.npz", sp.csr_array(values))
    return "data.npz"


def table_shards(extension, values):
    """The second has its columns in another order."""
    frame = pd.DataFrame(values, columns=NAMES).assign(id=[f"s{row}" for row in range(len(values))])
    for index, part in enumerate([frame[:400], frame[400:].iloc[:, ::-1]]):
        getattr(part, f"to_{extension}")(f"part{index}.{extension}", index=False)
    return f"'part*.{extension}'"


def exact_scores(model, values=X):
    return (values - values.mean(axis=0)) @ model.components_.T


@pytest.mark.parametrize("save", [npy_shards, zarr_array, hdf5, sparse_archive])
def test_fit_and_transform(run, save, monkeypatch):
    data = save(X)
    monkeypatch.setattr(BytesSource, "read", None)  # The client reads no values.
    facts = json.loads(run(f"fit {data} -k 3 -o model.npz --json").stdout)
    run(f"transform model.npz {data} -o scores.npy")
    assert "dask" in str(facts["report"])
    assert_promise(model := gpupca.load("model.npz"), X)
    np.testing.assert_allclose(np.load("scores.npy"), exact_scores(model), atol=1e-9)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_tables_keep_their_names_and_labels(run, extension):
    run(f"fit {table_shards(extension, X)} -k 3 -o model.npz --scores scores.csv")
    model, scores = gpupca.load("model.npz"), pd.read_csv("scores.csv", index_col="id")
    assert_promise(model, X)
    assert (list(model.feature_names_in_), scores.index[-1]) == (NAMES, "s899")
    np.testing.assert_allclose(scores, exact_scores(model), atol=1e-9)


def test_wide_shards(run):
    wide = known(18, [3, 2, 1], 1500)
    assert "gram on dask" in run(f"fit {npy_shards(wide)} -k 2 --solver gram --dry-run").stdout
    run("fit data -k 2 -o model.npz --scores scores.npy")
    assert_promise(model := gpupca.load("model.npz"), wide)
    np.testing.assert_allclose(np.load("scores.npy"), exact_scores(model, wide), atol=1e-9)


def test_a_missing_value_is_placed_in_its_file_and_leaves_no_output(run):
    holed = X.copy()
    holed[500, 1] = np.nan
    gpupca.PCA(2).fit(X).save("model.npz")
    for line in (f"fit {npy_shards(holed)}", "transform model.npz data -o scores.npy"):
        assert "3.npy, data row 51, column 2: the value is missing" in run(line, fails=True).stderr
    assert sorted(path.name for path in Path().iterdir()) == ["data", "model.npz"]


def test_a_local_cluster_is_started(run):
    run(f"fit {npy_shards(X)} -k 3 -o model.npz --device cpu --threads 1", scheduler="local")
    assert_promise(gpupca.load("model.npz"), X)


def test_a_scheduler_that_does_not_answer(run):
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        assert "Cannot reach a Dask scheduler" in run(f"fit {npy_shards(X)}", address, fails=True).stderr


def test_a_large_file_that_one_worker_would_hold_is_refused(tmp_path, monkeypatch):
    np.savetxt(path := tmp_path / "large.csv", X, delimiter=",")
    monkeypatch.setattr(remote, "_MAX_TASK_BYTES", 1000)
    monkeypatch.setattr("gpupca.io.scanning.CHUNK_CELLS", 10)
    with pytest.raises(ValueError, match="Split it into files of under 1KB"):
        remote.RemoteScan(gpupca.scan(path), {}).matrix()


def test_a_local_cluster_takes_work_only_from_holders_of_its_keys():
    with remote.connected("local", Options(device="cpu", threads=1)):
        client = get_client()
        assert client.scheduler.address.startswith("tls://127.0.0.1:") and client.security.require_encryption
