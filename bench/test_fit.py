"""Fits of data in memory, beside every installed peer."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

from bench.conftest import OURS
from bench.data import exact_pairs, fashion, genomes, made_up, made_up_counts, promise_error
from bench.peers import PEERS

WORKLOADS = {
    "4M x 32 float32, k=8": (partial(made_up, 4_000_000, 32), 8),
    "1M x 256 float32, k=32": (partial(made_up, 1_000_000, 256), 32),
    "500k x 256 float64, k=32": (partial(made_up, 500_000, 256, np.float64), 32),
    "200k x 768 float32, k=128": (partial(made_up, 200_000, 768), 128),
    "100k x 2,048 float32, k=10": (partial(made_up, 100_000, 2048), 10),
    "Fashion-MNIST, 70k x 784 uint8, k=50": (fashion, 50),
    "20k x 1,536 float32, k=0.95": (partial(made_up, 20_000, 1536), 0.95),
    "20k x 4,096 float32, k=50": (partial(made_up, 20_000, 4096), 50),
    "1,000 x 200k float32, k=20": (partial(made_up, 1000, 200_000), 20),
    "1000 Genomes, 1,092 x 14,079 int8, k=20": (genomes, 20),
    "CSR 100k x 2,000, 7% filled, k=50": (partial(made_up_counts, 100_000, 2000, 0.07), 50),
    "CSR 50k x 20,000, 2% filled, k=50": (partial(made_up_counts, 50_000, 20_000, 0.02), 50),
    "150 x 4 float64, k=2": (partial(made_up, 150, 4, np.float64), 2),
}


@pytest.fixture(scope="module", params=WORKLOADS)
def workload(request):
    make, k = WORKLOADS[request.param]
    X = make()
    return request.param, X, k, exact_pairs(X, min(*X.shape, 80 if "CSR" in request.param else 400))


@pytest.mark.parametrize("contender", [OURS, "scikit-learn"])
def test_data_frame(race, contender):
    X = made_up(1_000_000, 64, np.float64)
    frame, exact = pd.DataFrame(X).rename(columns="x{}".format), exact_pairs(X, 64)
    fit = PEERS[contender](frame, 8)
    race("pandas frame, 1M x 64 float64, k=8", contender, fit, lambda result: promise_error(*result, exact), 1e-8)


@pytest.mark.parametrize("contender", PEERS)
def test_fit(race, workload, contender):
    name, X, k, exact = workload
    tol = 1e-8 if X.dtype == np.float64 else 1e-4
    race(name, contender, PEERS[contender](X, k), lambda result: promise_error(*result, exact), tol)


def test_bare_product(race, workload):
    """What no fit through BLAS can beat: half of the rows on each of two threads, with no centring and no solving."""
    name, X, _, _ = workload
    if X.dtype.kind != "f" or X.shape[1] not in (256, 768):
        pytest.skip("the product does not set the time")
    with ThreadPoolExecutor(2) as pool, threadpool_limits(1):
        race(f"{name}: X.T @ X alone", "NumPy", lambda: sum(pool.map(lambda half: half.T @ half, np.split(X, 2))))
