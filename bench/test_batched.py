"""Batches of small problems, beside PyTorch's stacked eigh and a loop over scikit-learn."""

from functools import lru_cache

import numpy as np
import pytest

from bench.data import exact_pairs, made_up, promise_error
from gpupca import BatchedPCA

CHECKED = 50  # members whose errors are measured
WORKLOADS = [
    ((5000, 256, 32), 4, "float32"),
    ((100_000, 32, 3), 3, "float32"),
    ((64, 256, 384), 3, "float32"),
    ((2000, 256, 32), 4, "float64"),
    ((100_000, 20, 3), 3, "float64"),
    ((20_000, 64, 8), 8, "float32"),
    ((16, 1024, 768), 3, "float32"),
]


@lru_cache(maxsize=1)
def batch(shape, dtype):
    return made_up(shape[0] * shape[1], shape[2], dtype).reshape(shape)


def ours(X, k):
    pca = BatchedPCA(k, device="cpu").fit(X)
    return pca.explained_variance_, pca.components_


def stacked_eigh(X, k):
    """Of the covariance, or of the Gram matrix of wide members."""
    torch = pytest.importorskip("torch")
    (n, d), X = X.shape[1:], torch.from_numpy(X)
    X = X - X.mean(1, keepdim=True)
    values, vectors = torch.linalg.eigh(X.mT @ X if n >= d else X @ X.mT)
    values, axes = values[:, -k:].flip(1), vectors[..., -k:].flip(2).mT
    return (values / (n - 1)).numpy(), (axes if n >= d else axes @ X / values.sqrt()[..., None]).numpy()


def loop(X, k):
    from sklearn.decomposition import PCA

    if len(X) > 5000:
        pytest.skip("takes too long")
    fits = [PCA(k).fit(x) for x in X]
    return [fit.explained_variance_ for fit in fits], [fit.components_ for fit in fits]


CONTENDERS = {"gpupca": ours, "PyTorch stacked eigh": stacked_eigh, "scikit-learn loop": loop}


def name(workload):
    shape, k, dtype = workload
    return f"batch {' x '.join(f'{length:,}' for length in shape)} {dtype}, k={k}"


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda w: f"{'x'.join(map(str, w[0]))}-{w[2]}")
def test_batch(race, workload, contender):
    shape, k, dtype = workload
    X = batch(shape, dtype)

    def error(result):
        checked = zip(*result, X[:CHECKED], strict=False)
        return np.max(
            [promise_error(values, axes, exact_pairs(x, min(k + 8, shape[2]))) for values, axes, x in checked]
        )

    race(name(workload), contender, lambda: CONTENDERS[contender](X, k), error, 1e-4 if dtype == "float32" else 1e-8)
