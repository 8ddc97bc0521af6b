"""PCA as a scikit-learn estimator, thin over the engine."""

from typing import Any, Self

from sklearn.base import BaseEstimator, TransformerMixin

from gpupca import engine, model
from gpupca.backends.base import Array
from gpupca.files import PathLike


class PCA(TransformerMixin, BaseEstimator):
    def __init__(
        self,
        n_components: Any = None,
        *,
        center: bool = True,
        scale: Any = False,
        whiten: bool | str = False,
        whiten_epsilon: float = 0.0,
        missing: str = "raise",
        svd_solver: str = "auto",
        tol: float | None = None,
        device: str = "auto",
        memory: int | str | None = None,
        progress: bool = False,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.center, self.scale = n_components, center, scale
        self.whiten, self.whiten_epsilon, self.missing = whiten, whiten_epsilon, missing
        self.svd_solver, self.tol, self.device, self.memory = svd_solver, tol, device, memory
        self.progress, self.random_state = progress, random_state

    def _options(self) -> engine.Options:
        params = self.get_params()
        return engine.Options(solver=params.pop("svd_solver"), seed=params.pop("random_state") or 0, **params)

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        self._model, self._rows = engine.fit(X, self._options(), sample_weight), None
        return self

    def fit_transform(self, X: Any, y: None = None, sample_weight: Any = None) -> Any:
        self._model, scores = engine.fit_transform(X, self._options(), sample_weight)
        return scores

    def partial_fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        rows = getattr(self, "_rows", None) or engine.Accumulator(self._options())
        self._rows, self._model = rows.add(X, sample_weight), None
        return self

    @property
    def model_(self) -> model.Model:
        if self._model is None:
            self._model = self._rows.model()
        return self._model

    def transform(self, X: Any, out: Any = None) -> Any:
        return engine.transform(self.model_, X, self._options(), out)

    def inverse_transform(self, X: Any, out: Any = None) -> Any:
        return engine.inverse_transform(self.model_, X, self._options(), out)

    def save(self, path: PathLike) -> None:
        model.save(self.model_, path)

    @property
    def components_(self) -> Array:
        return self.model_.axes

    @property
    def explained_variance_(self) -> Array:
        return self.model_.variances

    @property
    def explained_variance_ratio_(self) -> Array:
        return self.model_.ratios

    @property
    def mean_(self) -> Array:
        return self.model_.centre

    @property
    def n_components_(self) -> int:
        return self.model_.n_components

    @property
    def report_(self) -> model.Report:
        return self.model_.report


IncrementalPCA = PCA


def load(path: PathLike) -> PCA:
    pca = PCA()
    pca._model = model.load(path)
    return pca
