"""The contenders. Each takes (X, k) and returns variances and axes."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import decomposition

import gpupca
from bench.conftest import OURS


def fitted(pca):
    return pca.explained_variance_, pca.components_


def ours(X, k):
    return lambda: fitted(gpupca.PCA(k, device="cpu").fit(X))


def scikit_learn(X, k):
    return lambda: fitted(decomposition.PCA(k, random_state=0).fit(X))


def scikit_learn_exact(X, k):
    """Its quickest solver that does not approximate, where that is not its default."""
    n, d = X.shape
    if (d <= 1000 and n >= 10 * d) or (sp.issparse(X) and d > 5000):
        pytest.skip("the same as its default")
    solver = "covariance_eigh" if d <= 2048 and n > d else "arpack"
    return lambda: fitted(decomposition.PCA(k, svd_solver=solver, random_state=0).fit(X))


def intel(X, k):
    library = pytest.importorskip("sklearnex.decomposition")
    _only_dense(X, k, most_features=5000)
    return lambda: fitted(library.PCA(k).fit(X))


def faiss(X, k):
    library = pytest.importorskip("faiss")
    _only_dense(X, k, most_features=2048)

    def fit():
        matrix = library.PCAMatrix(X.shape[1], k)
        matrix.max_points_per_d = len(X)  # By default it looks at a sample.
        matrix.train(X)
        axes = library.vector_to_array(matrix.PCAMat).reshape(-1, X.shape[1])[:k]
        return library.vector_to_array(matrix.eigenvalues)[:k] / (len(X) - 1), axes

    return fit


def torch_lowrank(X, k):
    torch = pytest.importorskip("torch")
    _only_dense(X, k, most_features=np.inf)

    def fit():
        torch.manual_seed(0)
        tensor = torch.from_numpy(X)
        _, values, vectors = torch.pca_lowrank(tensor if X.dtype.kind == "f" else tensor.float(), k)
        return values.numpy() ** 2 / (len(X) - 1), vectors.numpy().T

    return fit


def _only_dense(X, k, most_features):
    if sp.issparse(X) or k < 1 or X.shape[1] > most_features:
        pytest.skip("it takes neither sparse data nor a fraction, and is too slow on very wide data")


PEERS = {
    OURS: ours,
    "scikit-learn": scikit_learn,
    "scikit-learn, exact solver": scikit_learn_exact,
    "scikit-learn-intelex": intel,
    "faiss": faiss,
    "torch.pca_lowrank": torch_lowrank,
}
