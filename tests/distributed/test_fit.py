"""Fits of Dask arrays, on Dask's threads and on worker processes."""

import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse as sp
from threadpoolctl import threadpool_info

from gpupca import PCA, IncrementalPCA
from gpupca.backends.cpu import CPU
from gpupca.errors import BadValue, DeviceError
from gpupca.sources import dask_workers
from gpupca.sources.dask_workers import Workers
from tests import standin
from tests.distributed.conftest import WORKER_MEMORY
from tests.truth import assert_promise, known

TALL = known(1200, 2.0 ** -np.arange(8), 12) + 100
WIDE = known(30, 2.0 ** -np.arange(8), 900) + 100
COUNTS = sp.csr_array(np.random.default_rng(0).poisson(0.3, (400, 60)) * np.arange(1.0, 61))
SOLVERS = ["covariance_eigh", "gram", "krylov", "full"]


def assert_as_one_machine(X, lazy, k=3, weights=None, rows=slice(None), **options):
    pca = PCA(k, **options).fit(lazy, sample_weight=weights)
    preparation = {name: options[name] for name in ("center", "scale") if name in options}
    assert_promise(pca, X[rows], weights=weights if weights is None else weights[rows], **preparation)
    single = PCA(k, **options).fit(X, sample_weight=weights)
    assert (np.sum(pca.components_ * single.components_, axis=1) > 0.999).all()  # The signs too are the same.
    assert pca.report_.device.startswith("dask")
    return pca


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("X", "chunks", "solver"),
    [(TALL, (170, 12), solver) for solver in ("covariance_eigh", "krylov", "full")]
    + [(WIDE, (30, 130), solver) for solver in ("gram", "krylov", "full")],
)
def test_every_route_keeps_the_promise(client, X, chunks, solver, dtype):
    X = X.astype(dtype)
    assert assert_as_one_machine(X, da.from_array(X, chunks), svd_solver=solver).report_.solver == solver


@pytest.mark.parametrize("X", [TALL[:150], WIDE[:, :150]], ids=["tall", "wide"])
@pytest.mark.parametrize("chunks", [-1, (1, -1), (-1, 1), (17, 7)])
def test_any_chunks(X, chunks):
    assert_as_one_machine(X, da.from_array(X, chunks))


def test_uneven_and_empty_chunks(scheduler):
    assert_as_one_machine(TALL, da.from_array(TALL, ((0, 1, 700, 0, 499), (5, 7))))
    assert_as_one_machine(TALL, da.from_array(TALL, ((0, 1, 700, 0, 499), (12,))), svd_solver="full")


def test_unknown_chunk_sizes(scheduler):
    lazy = da.from_array(TALL, 200)
    chosen = lazy[lazy[:, 0] > 100]
    assert_as_one_machine(TALL[TALL[:, 0] > 100], chosen)
    assert np.isnan(chosen.shape[0])


def test_a_list_of_arrays_and_a_shuffled_one(client):
    assert_as_one_machine(TALL, [da.from_array(TALL[:500], 200), da.from_array(TALL[500:], 300)])
    assert_as_one_machine(TALL, da.from_array(TALL, (-1, 4)).rechunk((400, -1), method="p2p"))


def test_an_ill_conditioned_array_escalates_to_qr(client):
    X = known(600, [1, 1e-4, 1e-9], 3)
    assert assert_as_one_machine(X, da.from_array(X, 100)).report_.solver == "full"


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("chunks", [(100, 60), (150, 25)])
def test_sparse_chunks(solver, chunks):
    assert_as_one_machine(COUNTS, da.from_array(COUNTS, chunks), svd_solver=solver, scale=True)


def test_sparse_chunks_that_the_array_calls_dense(client):
    lazy = da.from_array(COUNTS.toarray(), 100).map_blocks(sp.csr_matrix, meta=np.empty((0, 0)))
    assert_as_one_machine(COUNTS, lazy, svd_solver="krylov")


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("options", [{"center": False}, {"scale": True}, {"scale": np.arange(1.0, 13)}])
def test_weights_and_options(solver, options):
    X, weights = TALL[:200] - 99, np.random.default_rng(1).integers(0, 4, 200).astype(float)
    assert_as_one_machine(X, da.from_array(X, (45, 12)), weights=weights, svd_solver=solver, **options)


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram"])
def test_missing_values(scheduler, solver):
    X = TALL[:200].copy()
    X[[3, 120, 199], [0, 5, 11]] = np.nan
    lazy, weights = da.from_array(X, (70, 5)), np.linspace(1, 2, 200)
    assert_as_one_machine(X, lazy, weights=weights, rows=~np.isnan(X).any(axis=1), missing="drop", svd_solver=solver)
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    assert_promise(PCA(3, missing="mean", svd_solver=solver).fit(lazy), filled)


@pytest.mark.parametrize("k", [0.95, "mle", None])
def test_each_way_to_choose_k(k):
    X = TALL + np.random.default_rng(2).normal(0, 1e-3, TALL.shape)
    assert PCA(k).fit(da.from_array(X, 300)).n_components_ == PCA(k).fit(X).n_components_


def test_partial_fit_takes_dask_arrays(scheduler):
    for memory in (None, "100KB"):  # with the rows held, and summarised by the workers
        pca = IncrementalPCA(3, memory=memory)
        assert_promise(pca.partial_fit(da.from_array(TALL[:700], 200)).partial_fit(da.from_array(TALL[700:])), TALL)


@pytest.mark.parametrize(("X", "solver"), [(TALL, "auto"), (TALL, "krylov"), (TALL, "full"), (WIDE, "gram")])
def test_a_nan_is_placed_in_the_whole_array(client, X, solver):
    X = X.copy()
    X[-7, -2] = np.nan
    with pytest.raises(BadValue, match=f"NaN at row {len(X) - 7}, column {X.shape[1] - 2} "):
        PCA(2, svd_solver=solver).fit(da.from_array(X, (len(X) // 3, X.shape[1] // 3)))


@pytest.mark.parametrize(
    ("lazy", "words"),
    [
        (da.ones(5), "Expected 2D array"),
        (da.ones((0, 3)), "0 sample"),
        (da.ones((4, 3), dtype=complex), "Complex"),
        (da.from_array(TALL, 600).map_blocks(np.negative, dtype=np.float32), "chunk of it holds float64"),
        (da.from_array(TALL, 600).map_blocks(lambda chunk: chunk[1:]), r"shape \(599, 12\), but the array says"),
        (da.ma.masked_greater(da.from_array(TALL, 600), 100), "NaN at row"),
    ],
)
def test_bad_arrays_are_refused(lazy, words):
    with pytest.raises(ValueError, match=words):
        PCA(1).fit(lazy)


def test_a_worker_that_lacks_the_device_says_so(client):
    with pytest.raises(DeviceError, match=r"CuPy|NVIDIA|no GPU"):
        PCA(1, device="cuda:99").fit(da.from_array(TALL))


@pytest.mark.parametrize(("X", "chunks"), [(TALL, (200, 12)), (TALL, (200, 5)), (WIDE, (30, 100)), (WIDE, (8, 900))])
@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_a_chunk_is_computed_at_most_once_for_each_pass(X, chunks, solver):
    computed = []
    lazy = da.from_array(X, chunks).map_blocks(lambda x, block_id: computed.append(block_id) or x, meta=X[:0])
    passes = PCA(2, svd_solver=solver).fit(lazy).report_.passes
    assert len(set(computed)) == lazy.npartitions
    assert max(Counter(computed).values()) <= passes


def test_a_task_keeps_to_one_thread(monkeypatch):
    seen, syrk = set(), type(CPU).syrk

    def watched(self, block, precision):
        if len(block) > 12:
            blas = {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}
            seen.add((threading.current_thread().name.startswith("gpupca"), *blas))
        return syrk(self, block, precision)

    monkeypatch.setattr(type(CPU), "syrk", watched)
    before = threadpool_info()
    PCA(2, memory="60KB", svd_solver="covariance_eigh").fit(da.from_array(TALL, 600))
    assert seen == {(False, 1)}
    assert threadpool_info()[: len(before)] == before


@pytest.mark.parametrize("solver", ["covariance_eigh", "krylov", "full"])
def test_tasks_share_little_and_get_only_their_own_weights(monkeypatch, solver):
    X, sizes, run = known(40_000, [3, 2, 1], 4), [], dask_workers.run

    def measured(graph, keys, receive):
        ours = [task for key, task in graph.items() if "gpupca_job" in str(key) or "_band" in str(key)]
        sizes.extend(len(dask_workers.pack(task, False)[0]) for task in ours)
        run(graph, keys, receive)

    monkeypatch.setattr(dask_workers, "run", measured)
    pca = PCA(2, svd_solver=solver, missing="drop").fit(da.from_array(X, 2000), sample_weight=np.full(len(X), 2.0))
    pca.transform(X[:3])  # Kernels that the client keeps must stay behind.
    pca.transform(da.from_array(X, 2000), out=np.empty((len(X), 2)))
    assert 8 * 2000 < max(sizes) < 8 * 2000 + 4000


def test_progress_follows_the_workers(scheduler, capsys):
    PCA(2, progress=True).fit(da.from_array(TALL, 300))
    assert "115k/115k" in capsys.readouterr().err


def _die_once(flag, chunk, block_id):
    if block_id == (9, 0) and not flag.exists():
        flag.touch()
        os._exit(1)
    return chunk


@pytest.mark.slow
def test_a_killed_worker_changes_no_bit(client, tmp_path):
    X = TALL.astype(np.float32)
    lazy, before = da.from_array(X, 100), set(client.run(os.getpid).values())
    calm = PCA(3).fit(lazy)
    shaken = PCA(3).fit(lazy.map_blocks(partial(_die_once, tmp_path / "died"), meta=X[:0]))
    assert set(client.run(os.getpid).values()) != before
    np.testing.assert_array_equal(shaken.components_, calm.components_)
    np.testing.assert_array_equal(shaken.explained_variance_, calm.explained_variance_)


@pytest.mark.slow
def test_an_array_larger_than_all_the_workers_memory(client):
    base = (known(500, [5, 3, 1], 32) + 50).astype(np.float32)
    copies, chunks = 250, 100  # Repeating rows leaves the components as they were.
    lazy = da.map_blocks(lambda: np.tile(base, (copies, 1)), chunks=((500 * copies,) * chunks, (32,)), meta=base[:0])
    assert lazy.nbytes > 1.5 * 2 * WORKER_MEMORY
    before = client.run(os.getpid)
    pca = PCA(3).fit(lazy)
    assert_promise(pca, base, weights=np.full(500, copies * chunks))
    assert client.run(os.getpid) == before


# Dask cannot join the stand-in's sparse chunks, as the gram route would need.
@pytest.mark.parametrize(
    ("solver", "kind"), sorted({*product(SOLVERS, ["host", "cupy", "cupy sparse"])} - {("gram", "cupy sparse")})
)
def test_workers_use_their_devices(solver, kind):
    X = COUNTS.astype(np.float32) if kind == "cupy sparse" else TALL[:300].astype(np.float32)
    with standin.installed() as machine:
        from gpupca.backends import cuda

        lazy = da.from_array(X, (100, X.shape[1]))
        if kind != "host":
            lazy = lazy.map_blocks(cuda.open_device(0).asarray, meta=lazy._meta)
        device = "cuda" if kind == "host" else "auto"
        pca = assert_as_one_machine(X, lazy, svd_solver=solver, weights=np.linspace(1, 2, X.shape[0]), device=device)
        assert pca.report_.device == "dask (cuda)"
        assert machine.gpus[0].peak > 100 * X.shape[1]


@pytest.mark.parametrize(("repays", "device"), [(True, "dask (cuda)"), (False, "dask (cpu)")])
def test_auto_uses_a_device_only_for_a_job_that_repays_it(monkeypatch, repays, device):
    monkeypatch.setattr("gpupca.backends.devices.repays_gpu", lambda *_: repays)
    with standin.installed():
        assert PCA(2).fit(da.from_array(TALL)).report_.device == device


def test_workers_that_share_a_host_do_not_all_claim_its_device(client):
    assert client.submit(Workers, "auto", True, None, TALL.dtype).result().device == "cpu"


def test_the_other_local_schedulers_work():
    with dask.config.set(scheduler="synchronous"):
        assert_as_one_machine(WIDE, da.from_array(WIDE, (30, 300)))


def test_the_cluster_listens_on_loopback_alone(client):
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    hosts = {link.laddr.ip for process in processes for link in process.net_connections() if link.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}


def test_dask_is_not_imported_without_need():
    code = "import sys, numpy, gpupca.cli, gpupca.fit.run as run; run.fit(numpy.eye(99), run.Options())"
    code += "; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "gpupca.fit.run" in loaded
    assert not {"dask", "distributed"} & set(loaded)


def test_a_sparse_array_whose_first_chunk_is_empty():
    X = sp.vstack([sp.csr_array((100, 60)), COUNTS], format="csr")
    assert_as_one_machine(X, da.from_array(X, (100, 60)), svd_solver="krylov")


def test_blas_is_limited_and_restored_whichever_thread_asks():
    def counts():
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    def limited():
        with CPU.active():
            return set(counts())

    before = counts()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        assert first.submit(limited).result() == limited() == second.submit(limited).result() == {1}
        PCA(2).fit(da.from_array(TALL, 100)).transform(da.from_array(TALL, 100)).compute()
        assert counts() == before


@pytest.mark.parametrize(
    "form",
    [
        lambda X: da.from_array(X, (len(X) // 3, -1)).persist(),
        lambda X: da.from_array(X, (len(X) // 3, X.shape[1] // 2)).persist(),
        lambda X: da.from_array(X - 1, (len(X) // 3, -1)).persist() + 1,
        lambda X: da.ma.masked_array(da.from_array(X, (len(X) // 3, -1))).persist(),
        lambda X: pytest.importorskip("xarray").DataArray(da.from_array(X, (len(X) // 3, -1))).persist(),
        lambda X: dd.from_pandas(pd.DataFrame(X), 3).persist(),
    ],
    ids=["rows", "grid", "derived", "masked", "xarray", "frame"],
)
@pytest.mark.parametrize("X", [TALL, WIDE[:, :60]], ids=["tall", "wide"])
def test_a_persisted_array(client, form, X):
    lazy = form(X)
    pca = assert_as_one_machine(X, lazy)
    scores = (X - X.mean(axis=0)) @ pca.components_.T
    np.testing.assert_allclose(pca.transform(lazy), scores, atol=1e-9)
    np.testing.assert_allclose(pca.transform(lazy, out=np.empty((len(X), 3))), scores, atol=1e-9)
    np.testing.assert_allclose(IncrementalPCA(3).fit(lazy).components_, pca.components_, atol=1e-7)


def test_a_missing_value_in_a_persisted_array(client):
    holed = TALL.copy()
    holed[700, 3] = np.nan
    lazy = da.from_array(holed, (400, -1)).persist()
    with pytest.raises(BadValue, match="NaN at row 700, column 3"):
        PCA(3).fit(lazy)
    assert_as_one_machine(holed, lazy, rows=np.arange(1200) != 700, missing="drop")
