"""gpupca and its peers. Each is given a Case and returns the call to time, which gives variances and axes.

Where `transform` is timed, the call gives scores and axes.
"""

from typing import Any, NamedTuple

import numpy as np
import pytest

import gpupca


class Case(NamedTuple):
    xp: Any
    X: Any
    k: int
    tiny: bool
    scores: bool

    def shared(self):
        """X for another library. Only a real CuPy array can be passed on, so tiny mode passes a host copy."""
        if isinstance(self.X, np.ndarray) or hasattr(self.X, "nnz") or self.scores:
            pytest.skip("host data, sparse data and transform are compared with CuPy only")
        return self.X.get() if self.tiny else self.X

    def matrix(self):
        if self.X.ndim > 2:
            pytest.skip("takes no batch")
        return self.shared()


def _pairs(model):
    return model.explained_variance_, model.components_


def ours(case):
    estimator = gpupca.BatchedPCA if case.X.ndim > 2 else gpupca.PCA
    tall_on_host = isinstance(case.X, np.ndarray) and case.X.shape[1] < 1000  # That one is to be out of core.
    model = estimator(case.k, device="cuda", memory="2GB" if tall_on_host else None)
    if case.scores:
        model.fit(case.X)
        return lambda: (model.transform(case.X), model.components_)
    return lambda: _pairs(model.fit(case.X))


def _recipe(eigh, X, k, is_copy=False):
    """Centre, multiply on the shorter side, and take every eigenpair. The k largest are returned, rising."""
    (n, d), mean = X.shape[-2:], X.mean(-2)[..., None, :]
    if is_copy:
        X -= mean
    else:
        X = X - mean
    values, vectors = eigh(X.mT @ X if n >= d else X @ X.mT)
    values, rows = values[..., -k:], vectors[..., -k:].mT
    return values / (n - 1), rows if n >= d else rows @ X / values[..., None] ** 0.5


def _sparse_recipe(xp, X, k):
    """The covariance from dense blocks, less the mean's part."""
    from cupyx.cusparse import sparseToDense

    (n, d), products, sums = X.shape, 0, 0
    for start in range(0, n, 2**15):
        block = sparseToDense(X[start : start + 2**15])
        products, sums = products + block.T @ block, sums + xp.ones(len(block), dtype=X.dtype) @ block
    values, vectors = xp.linalg.eigh(products - sums[:, None] * (sums / n))
    return values[d - k :] / (n - 1), vectors[:, d - k :].T


def plain_cupy(case):
    def fit():
        X = case.X
        if hasattr(X, "nnz"):
            return _sparse_recipe(case.xp, X, case.k)
        if isinstance(X, np.ndarray):
            X = case.xp.empty(X.shape, dtype=X.dtype)
            X.set(case.X)  # unlike asarray, this does not first pin a copy of the whole
        X = X.astype(np.float32, copy=False)
        return _recipe(case.xp.linalg.eigh, X, case.k, X is not case.X)

    if not case.scores:
        return fit
    axes, mean = fit()[1].copy(), case.X.mean(axis=0)
    return lambda: (case.X @ axes.T - mean @ axes.T, axes)


def plain_torch(case):
    torch = pytest.importorskip("torch", reason="not installed")
    X = torch.from_dlpack(case.shared())
    return lambda: _recipe(torch.linalg.eigh, X.float(), case.k, X.dtype != torch.float32)


def plain_jax(case):
    jax = pytest.importorskip("jax", reason="not installed")
    X = jax.numpy.from_dlpack(case.shared())
    return lambda: jax.block_until_ready(_recipe(jax.numpy.linalg.eigh, X.astype(np.float32), case.k))


def torch_lowrank(case):
    torch = pytest.importorskip("torch", reason="not installed")
    X = torch.from_dlpack(case.shared())

    def fit():
        _, values, vectors = torch.pca_lowrank(X.float(), q=case.k)
        return values**2 / (X.shape[-2] - 1), vectors.mT

    return fit


def sklearn_array_api(case):
    import sklearn
    from sklearn.decomposition import PCA

    if sklearn.__version__.startswith("1.6."):  # Later ones bring it with them.
        pytest.importorskip("array_api_compat", reason="needs array-api-compat")
    X = case.matrix()
    # Its default normaliser, LU, is not available through the Array API.
    model = PCA(case.k, power_iteration_normalizer="QR", random_state=0)

    def fit():
        with sklearn.config_context(array_api_dispatch=True):
            return _pairs(model.fit(X.astype(np.float32, copy=False)))

    return fit


def cuml(case):
    library = pytest.importorskip("cuml", reason="not installed")
    X, model = case.matrix(), library.PCA(n_components=case.k)
    return lambda: _pairs(model.fit(X.astype(np.float32, copy=False)))


# Those that never solve a full eigenproblem come first, so that one which outlasts the clock costs the least.
CONTENDERS = {
    "gpupca": ours,
    "torch.pca_lowrank": torch_lowrank,
    "scikit-learn, Array API": sklearn_array_api,
    "CuPy, re-creating cuML's recipe": plain_cupy,
    "PyTorch, the same recipe": plain_torch,
    "cuML": cuml,
    "JAX, the same recipe": plain_jax,  # last, since it never gives memory back
}
