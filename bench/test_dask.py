"""A Dask array read from disk: beside dask-ml on Dask's threads, and on one worker process and two."""

import dask.array as da
import pytest
from distributed import Client

import gpupca
from bench.conftest import OURS
from bench.data import exact_pairs, made_up, promise_error
from gpupca.cli.cluster import local_cluster

N, D, K, CHUNKS = 400_000, 384, 32, 16
WORKLOAD = "Dask, 400k x 384 float32 on disk, k=32"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The array, and the error of an estimator fitted to it."""
    folder, X = tmp_path_factory.mktemp("dask"), made_up(N, D)
    da.to_npy_stack(folder, da.from_array(X, (N // CHUNKS, D), name=False))
    exact = exact_pairs(X, 2 * K)
    yield da.from_npy_stack(folder), lambda pca: promise_error(pca.explained_variance_, pca.components_, exact)
    for file in folder.iterdir():
        file.unlink()


def dask_ml(**options):
    return pytest.importorskip("dask_ml.decomposition").PCA(K, random_state=0, **options)


@pytest.mark.parametrize(
    ("name", "make"),
    [(OURS, lambda: gpupca.PCA(K)), ("dask-ml", dask_ml), ("dask-ml, full", lambda: dask_ml(svd_solver="full"))],
    ids=["gpupca", "dask_ml", "dask_ml_full"],
)
def test_threads(race, stored, name, make):
    array, error = stored
    race(f"{WORKLOAD}, threads", name, lambda: make().fit(array), error)


@pytest.mark.parametrize(
    ("name", "workers", "make"),
    [(OURS, 2, lambda: gpupca.PCA(K)), ("dask-ml", 2, dask_ml), ("gpupca, 1 worker", 1, lambda: gpupca.PCA(K))],
    ids=["gpupca", "dask_ml", "one_worker"],
)
def test_workers(race, stored, name, workers, make):
    """The ratio in the last row is the speed-up from one worker to two."""
    array, error = stored
    with local_cluster(workers, 1) as cluster, Client(cluster):
        race(f"{WORKLOAD}, 2 workers", name, lambda: make().fit(array), error)
