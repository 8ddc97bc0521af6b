"""The textbook's dense float64 formulas, and one table in every form that a user may hold it."""

import numpy as np
import pytest
from scipy import sparse, stats

SOLVERS = ["covariance_eigh", "gram", "full", "krylov"]


class Reference:
    """Weights are whole numbers here, so that they can be applied by repeating rows."""

    def __init__(self, X, k, weights=None, center=True, scale=False, whiten=False, whiten_epsilon=0.0, missing="raise"):
        X = np.repeat(np.asarray(X, float), 1 if weights is None else weights, axis=0)
        if missing == "drop":
            X = X[~np.isnan(X).any(axis=1)]
        self.fill = np.nanmean(X, axis=0) if missing == "mean" else np.nan
        X = np.where(np.isnan(X), self.fill, X)
        self.n, self.mean = len(X), X.mean(axis=0) * center
        self.scale = X.std(axis=0, ddof=1) if scale is True else np.ones(X.shape[1]) if scale is False else scale
        _, values, components = np.linalg.svd(self.prepared(X), full_matrices=False)
        components *= np.sign(components[np.arange(len(components)), abs(components).argmax(axis=1)])[:, None]
        self.spectrum = values**2 / (self.n - center)
        self.components, self.variances, self.rest = components[:k], self.spectrum[:k], self.spectrum[k:]
        self.noise = self.rest.sum() / max(X.shape[1] - k, 1)
        self.whitening = self.components / np.sqrt(self.variances + whiten_epsilon)[:, None]
        if whiten == "zca":
            self.whitening = self.components.T @ self.whitening
        self.map = self.whitening if whiten else self.components

    def prepared(self, X):
        return (np.where(np.isnan(X), self.fill, X) - self.mean) / self.scale

    def transform(self, X):
        return self.prepared(X) @ self.map.T

    def reconstruction(self, X):
        return self.prepared(X) @ self.components.T @ self.components * self.scale + self.mean

    def residual(self, X):
        return self.prepared(X) - (self.prepared(X) @ self.components.T) @ self.components

    def t2_parts(self, X):
        return ((self.prepared(X) @ self.components.T / np.sqrt(self.variances)) @ self.components) ** 2

    def t2(self, X):
        return ((self.prepared(X) @ self.components.T) ** 2 / self.variances).sum(axis=1)

    def covariance(self):
        scaled = self.components.T * (self.variances - self.noise) @ self.components + self.noise * np.eye(
            len(self.mean)
        )
        return scaled * np.outer(self.scale, self.scale)

    def log_likelihood(self, X):
        return stats.multivariate_normal(self.mean, self.covariance()).logpdf(np.where(np.isnan(X), self.fill, X))


def forms(X, folder, device="cpu"):
    """Each is a function, since an iterator can be read only once."""
    path, third = folder / f"{len(X)}.npy", len(X) // 3
    np.save(path, X)
    h5py = pytest.importorskip("h5py")
    dataset = h5py.File(path.with_suffix(".h5"), "w", driver="core", backing_store=False).create_dataset("X", data=X)
    names = [f"x{column}" for column in range(X.shape[1])]
    made = {
        "array": lambda: X,
        "fortran": lambda: np.asfortranarray(X),
        "csr": lambda: sparse.csr_array(X),
        "csc": lambda: sparse.csc_matrix(X),
        "path": lambda: path,
        "hdf5": lambda: dataset,
        "shards": lambda: [X[:third], X[third:]],
        "stream": lambda: iter([X[:third], X[third : third + 1], X[third + 1 :]]),
        "pandas": lambda: pytest.importorskip("pandas").DataFrame(X, columns=names).astype(f"Float{8 * X.itemsize}"),
        "polars": lambda: pytest.importorskip("polars").DataFrame(X, schema=names, orient="row", nan_to_null=True),
    }
    if device != "cpu":
        import cupy
        from cupyx.scipy.sparse import csr_matrix

        made |= {"cupy": lambda: cupy.asarray(X), "cupy csr": lambda: csr_matrix(sparse.csr_matrix(X))}
    return made


def close(found, expected, tol, name=""):
    """To `tol` of the largest expected value, with NaN in the same places."""
    found = found.get() if hasattr(found, "get") else np.asarray(found)
    assert found.shape == np.shape(expected), name
    np.testing.assert_allclose(found, expected, rtol=0, atol=tol * np.nanmax(np.abs(expected)), err_msg=name)
