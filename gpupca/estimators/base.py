"""All that a fitted estimator offers, thin over the engine and the model."""

import math
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import validate_data

from gpupca import _pickles
from gpupca._types import Array, is_sparse
from gpupca.backends.devices import device_name
from gpupca.estimators.state import Attribute, Fitted
from gpupca.model import Model, output, ppca
from gpupca.model.importance import Importance
from gpupca.model.limits import ControlLimits, control_limits, empirical_limits
from gpupca.options import Options
from gpupca.sources import tensors
from gpupca.sources.base import ROWS
from gpupca.sources.dataframe import FEW_VALUES, library_of, open_frame
from gpupca.transform import diagnostics
from gpupca.transform.functions import BlockFunction
from gpupca.transform.run import apply, inverse_transform, iter_transform, transform


@lru_cache(maxsize=64, typed=True)
def _running(device: str, memory: int | str | None, progress: bool) -> Options:
    return Options(device=device, memory=memory, progress=progress)


def _typed(model: Model, values: Array, yardstick: Array | None = None) -> Array:
    return output.typed(values, model.dtype, model.tol, yardstick)


def _matrix(model: Model, matrix: Array) -> Array:
    return output.typed_matrix(matrix, model.dtype, model.tol)


def _feature_names(fit: Fitted) -> Array:
    if fit.names is None:
        raise AttributeError("feature_names_in_ exists only after a fit on columns that have names.")
    return np.array(fit.names, object)


def _scale(fit: Fitted) -> Array | None:
    return None if fit.model.scale is None else _typed(fit.model, fit.model.scale)


class _Framed(TransformerMixin):
    """scikit-learn wraps these two methods, so that they follow `set_output`."""

    def transform(self, X: Any) -> Any:
        return self._frameable(self._transform(X, None))

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit`, then `transform`. It also takes an iterator, which can be read only once."""
        return self._frameable(self._fit_transform(X, sample_weight))

    def _frameable(self, scores: Any) -> Any:
        """pandas and polars take only arrays on the host."""
        if type(scores) is np.ndarray or _get_output_config("transform", self)["dense"] == "default":
            return scores
        return np.asarray(tensors.to_host(scores))


# Its own `transform` is left unwrapped, since `out` must come back as it is.
class FittedPCA(ClassNamePrefixFeaturesOutMixin, _Framed, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    __metadata_request__transform: ClassVar = {"out": UNUSED}
    __metadata_request__inverse_transform: ClassVar = {"out": UNUSED}

    _fitted: Fitted | None = None

    components_ = Attribute(lambda fit: _matrix(fit.model, fit.model.components))
    explained_variance_ = Attribute(lambda fit: _typed(fit.model, fit.model.variances))
    explained_variance_ratio_ = Attribute(lambda fit: _typed(fit.model, fit.model.ratios))
    singular_values_ = Attribute(lambda fit: _typed(fit.model, fit.model.singular_values))
    noise_variance_ = Attribute(lambda fit: _typed(fit.model, fit.model.noise_variance)[()])
    mean_ = Attribute(lambda fit: _typed(fit.model, fit.model.centre, fit.model.feature_std))
    scale_ = Attribute(_scale)
    loadings_ = Attribute(lambda fit: _matrix(fit.model, fit.model.loadings))
    n_components_ = Attribute(lambda fit: fit.model.n_components)
    n_samples_ = Attribute(lambda fit: fit.count)
    n_features_in_ = Attribute(lambda fit: fit.n_features)
    feature_names_in_ = Attribute(_feature_names)
    report_ = Attribute(lambda fit: fit.model.report)

    @property
    def model_(self) -> Model:
        """The frozen result, from which every attribute is derived."""
        return self._require_fit().whitened(self.whiten, self.whiten_epsilon)

    def transform(self, X: Any, out: Any = None) -> Any:
        """Scores, (n, k), or (n, d) with ZCA. Given `out`, an array or a .npy path, it fills and returns that."""
        return super().transform(X) if out is None else self._transform(X, out)

    def inverse_transform(self, X: Any, out: Any = None) -> Any:
        """Rows in the data's units, (n, d), from scores. Whitening is undone."""
        return inverse_transform(self.model_, X, self._running(), out)

    def score_samples(self, X: Any) -> Any:
        """Each row's log-likelihood under probabilistic PCA, (n,)."""
        return self._diagnose(diagnostics.LogLikelihood, X)[:, 0]

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows, without those that missing="drop" leaves out."""
        samples = np.asarray(tensors.to_host(self.score_samples(X)), np.float64)
        if self.model_.missing == "drop":
            samples = samples[samples == samples]
        if samples.shape[0] == 0:
            raise ValueError("X has no complete rows, so there is no mean to take. Give at least one.")
        return float(samples.mean())

    def hotelling_t2(self, X: Any) -> Any:
        """Each row's T², (n,): its squared Mahalanobis distance along the components."""
        return self._diagnose(diagnostics.HotellingT2, X)[:, 0]

    def squared_residual(self, X: Any) -> Any:
        """Each row's Q, (n,): its squared distance from the components' span, after scaling."""
        return self._diagnose(diagnostics.SquaredResidual, X)[:, 0]

    def t2_contributions(self, X: Any, out: Any = None) -> Any:
        """Each feature's part in T², (n, d). A row's parts are not negative, and add up to its T²."""
        return self._diagnose(diagnostics.T2Contributions, X, out)

    def q_contributions(self, X: Any, out: Any = None) -> Any:
        """Each feature's part in Q, (n, d): the squares of the residual."""
        return self._diagnose(diagnostics.QContributions, X, out)

    def control_limits(self, level: float = 0.99, X: Any = None, corrected: bool = True) -> ControlLimits:
        """The limits `(t2, q)`, each of which a share `level` of new Gaussian rows stay within.

        Given `X`, normal rows that the fit has not seen, they are the quantiles of its T² and Q instead.
        `corrected=False` gives the textbook's limit for Q, which takes the sample's variances for the true ones.
        """
        if X is None:
            return control_limits(self.model_, level, corrected)
        model = diagnostics.for_squares(self.model_)
        rows = self._named(X, model.feature_names, model.feature_std)
        return empirical_limits(model, iter_transform(diagnostics.Monitor, model, rows, self._running()), level)

    def get_covariance(self) -> Array:
        """The covariance that the model gives the data, (d, d), in the data's units."""
        return _matrix(self.model_, ppca.covariance(self._with_room()))

    def get_precision(self) -> Array:
        """The inverse of `get_covariance()`, over the directions that have any variance."""
        return _matrix(self.model_, ppca.precision(self._with_room()))

    def get_whitening_matrix(self) -> Array:
        """W such that `(X - mean_) @ W.T` is white: (d, d) with whiten="zca", else (k, d)."""
        model = self._with_room() if self.model_.whiten == "zca" else self.model_
        return _matrix(model, model.whitening_matrix())

    def summary(self) -> Importance:
        """Each component's deviation, variance and share. It prints as a table."""
        return Importance.of(self.model_)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """pca0, pca1, ...; or the features' own names with ZCA, which keeps their axes."""
        if self.model_.whiten == "zca":
            return OneToOneFeatureMixin.get_feature_names_out(self, input_features).copy()
        return super().get_feature_names_out(input_features)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"_fitted": self._fitted.to_data()} if self._fitted else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        fitted = _pickles.upgrade(state.get("_fitted"))
        super().__setstate__(state | {"_fitted": Fitted.from_data(fitted)} if fitted else state)

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.missing != "raise"
        return tags

    def _require_fit(self) -> Fitted:
        if self._fitted is None:
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call fit first.")
        return self._fitted

    def _running(self) -> Options:
        return _running(device_name(self.device), self.memory, self.progress)

    def _transform(self, X: Any, out: Any) -> Any:
        model = self.model_
        return transform(model, self._named(X, model.feature_names, model.feature_std, out), self._running(), out)

    def _diagnose(self, kind: type[BlockFunction], X: Any, out: Any = None) -> Any:
        model = diagnostics.for_squares(self.model_)
        return apply(kind, model, self._named(X, model.feature_names, model.feature_std, out), self._running(), out)

    def _named(self, X: Any, names: tuple[str, ...] | None, spread: Array = None, out: Any = None) -> Any:
        """X, after scikit-learn's warnings and errors about names. The engine checks those of files and streams."""
        if names is None and type(X) is np.ndarray:
            return X
        source = open_frame(X, spread) if library_of(X) else None
        if source.feature_names != names if source else names is not None and _is_bare(X):
            import pandas

            header = pandas.DataFrame(columns=source and source.feature_names)  # It knows fewer kinds of frame.
            validate_data(self, header, reset=False, skip_check_array=True, ensure_2d=False)
        elif source and source.device_id is None and out is None and math.prod(source.shape) <= FEW_VALUES:
            return source.block(ROWS, slice(0, source.shape[0]))  # The engine is quickest on a small array.
        return source if source and out is None else X  # `out` is compared with the frame's own memory.

    def _with_room(self) -> Model:
        """The model, if a d x d matrix fits in memory."""
        mend = "Use its factors: components_, explained_variance_ and noise_variance_."
        output.require_square(self.n_features_in_, 2, mend)
        return self.model_


def _is_bare(X: Any) -> bool:
    """Whether it is a matrix in memory, which has no place for names."""
    if isinstance(X, (list, tuple)):
        return bool(X) and isinstance(X[0], (list, tuple))
    return isinstance(X, np.ndarray) or is_sparse(X)
