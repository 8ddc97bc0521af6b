"""gpupca and its peers. Each is given a Case and returns the call to time, which gives variances and axes."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import gpupca


class Case(NamedTuple):
    xp: Any
    X: Any
    k: int
    tiny: bool

    def shared(self):
        """X for another library. Only a real CuPy array can be passed on, so tiny mode passes a host copy."""
        if isinstance(self.X, np.ndarray):
            pytest.skip("host data is compared with CuPy only")
        return self.X.get() if self.tiny else self.X

    def matrix(self):
        if self.X.ndim > 2:
            pytest.skip("takes no batch")
        return self.shared()


def _pairs(model):
    return model.explained_variance_, model.components_


def ours(case):
    estimator = gpupca.BatchedPCA if case.X.ndim > 2 else gpupca.PCA
    memory = "2GB" if isinstance(case.X, np.ndarray) else None
    return lambda: _pairs(estimator(case.k, device="cuda", memory=memory).fit(case.X))


def _recipe(eigh, X, k):
    """Centre, multiply on the shorter side, and take every eigenpair. The k largest are returned, rising."""
    n, d = X.shape[-2:]
    X = X - X.mean(-2)[..., None, :]
    values, vectors = eigh(X.mT @ X if n >= d else X @ X.mT)
    values, rows = values[..., -k:], vectors[..., -k:].mT
    return values / (n - 1), rows if n >= d else rows @ X / values[..., None] ** 0.5


def plain_cupy(case):
    def fit():
        X = case.X
        if isinstance(X, np.ndarray):
            X = case.xp.empty(X.shape, dtype=X.dtype)
            X.set(case.X)  # unlike asarray, this does not first pin a copy of the whole
        return _recipe(case.xp.linalg.eigh, X.astype(np.float32, copy=False), case.k)

    return fit


def plain_torch(case):
    torch = pytest.importorskip("torch", reason="not installed")
    X = torch.from_dlpack(case.shared())
    return lambda: _recipe(torch.linalg.eigh, X.float(), case.k)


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
