import dask
import pytest
from distributed import Client

from gpupca.cli.cluster import local_cluster

WORKER_MEMORY = 500_000_000


@pytest.fixture(scope="package")
def cluster():
    with local_cluster(2, 1, memory_limit=WORKER_MEMORY) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    """Worker processes, as the scheduler in use for one test only."""
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("client")
        yield
    else:
        with dask.config.set(scheduler=None):
            yield
