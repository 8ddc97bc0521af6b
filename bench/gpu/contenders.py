"""gpupca and its peers. Each is given a Case and returns the call to time, which gives variances on the host."""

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


def ours(case):
    if case.X.ndim > 2 and not hasattr(gpupca, "BatchedPCA"):
        pytest.skip("takes no batch")
    estimator = gpupca.BatchedPCA if case.X.ndim > 2 else gpupca.PCA
    memory = "2GB" if isinstance(case.X, np.ndarray) else None
    return lambda: case.xp.asnumpy(estimator(case.k, device="cuda", memory=memory).fit(case.X).explained_variance_)


def _recipe(eigh, X):
    """Centre, multiply on the shorter side, and take every eigenpair. Returns variances, rising."""
    n, d = X.shape[-2:]
    X = X - X.mean(-2)[..., None, :]
    return eigh(X.mT @ X if n >= d else X @ X.mT)[0] / (n - 1)


def _leading(rising, k):
    return np.asarray(rising)[..., ::-1][..., :k]


def plain_cupy(case):
    def fit():
        X = case.X
        if isinstance(X, np.ndarray):
            X = case.xp.empty(X.shape, dtype=X.dtype)
            X.set(case.X)  # unlike asarray, this does not first pin a copy of the whole
        return _leading(_recipe(case.xp.linalg.eigh, X.astype(np.float32, copy=False)).get(), case.k)

    return fit


def plain_torch(case):
    torch = pytest.importorskip("torch", reason="not installed")
    X = torch.from_dlpack(case.shared())
    return lambda: _leading(_recipe(torch.linalg.eigh, X.float()).cpu(), case.k)


def plain_jax(case):
    jax = pytest.importorskip("jax", reason="not installed")
    X = jax.numpy.from_dlpack(case.shared())
    return lambda: _leading(_recipe(jax.numpy.linalg.eigh, X.astype(np.float32)), case.k)


def torch_lowrank(case):
    torch = pytest.importorskip("torch", reason="not installed")
    X = torch.from_dlpack(case.shared())
    return lambda: torch.pca_lowrank(X.float(), q=case.k)[1].cpu().numpy() ** 2 / (X.shape[-2] - 1)


def sklearn_array_api(case):
    import sklearn
    from sklearn.decomposition import PCA

    X = case.matrix()
    # Its default normaliser, LU, is not available through the Array API.
    model = PCA(case.k, power_iteration_normalizer="QR", random_state=0)

    def fit():
        with sklearn.config_context(array_api_dispatch=True):
            return case.xp.asnumpy(model.fit(X.astype(np.float32, copy=False)).explained_variance_)

    return fit


def cuml(case):
    library = pytest.importorskip("cuml", reason="not installed")
    X, model = case.matrix(), library.PCA(n_components=case.k)
    return lambda: case.xp.asnumpy(model.fit(X.astype(np.float32, copy=False)).explained_variance_)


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
