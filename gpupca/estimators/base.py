"""What an estimator has learnt, and all that a fitted one offers. The work is done by `transform` and `model`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Generic, overload

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import validate_data

from gpupca import _pickles
from gpupca._types import HostArray, T, Whiten, is_sparse
from gpupca.backends.devices import device_name
from gpupca.fit.incremental import IncrementalFit
from gpupca.model import Model, file, output, ppca
from gpupca.model.limits import ControlLimits, control_limits, empirical_limits
from gpupca.model.output import Importance
from gpupca.options import Options
from gpupca.sources import tensors
from gpupca.sources.base import ROWS
from gpupca.sources.dataframe import FEW_VALUES, library_of, open_frame
from gpupca.transform import diagnostics
from gpupca.transform.functions import BlockFunction
from gpupca.transform.run import apply, inverse_transform, iter_transform, transform

_VERSION = 1  # of the data in a pickle
_cached_options = lru_cache(maxsize=64, typed=True)(Options)  # Checking them takes as long as a small transform.


@dataclass(eq=False)
class Fitted:
    """A model, or rows that are solved when a result is first read, or both.

    An estimator replaces it whole, so a failed fit changes nothing and no attribute can go stale.
    """

    _model: Model | None
    rows: IncrementalFit | None = None  # what `partial_fit` goes on from
    attributes: dict[str, Any] = field(default_factory=dict)

    def to_data(self) -> dict[str, Any]:
        """Plain values and host arrays, for a pickle."""
        model = self._model and file.to_data(self._model)
        return {"version": _VERSION, "model": model, "partial_fit": self.rows and self.rows.to_data()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Fitted":
        if data["version"] > _VERSION:
            raise ValueError("This pickle is from a later gpupca. Upgrade gpupca to open it.")
        model = data["model"] and file.from_data(**data["model"])
        return cls(model, data["partial_fit"] and IncrementalFit.from_data(data["partial_fit"]))

    @property
    def model(self) -> Model:
        if self._model is None:
            assert self.rows is not None
            try:
                self._model = self.rows.model()
            except ValueError as error:
                raise NotFittedError(f"The rows given to partial_fit make no model yet. {error}") from error
        return self._model

    def whitened(self, whiten: Whiten, epsilon: float) -> Model:
        """Whitening needs no new fit, so it follows the estimator's parameters, as in scikit-learn."""
        model = self.model
        if whiten != model.whiten or epsilon != model.whiten_epsilon:
            checked = Options(whiten=whiten, whiten_epsilon=epsilon)
            self._model = model = replace(model, whiten=checked.whiten, whiten_epsilon=float(epsilon))
        return model

    # These three need no solving.

    @property
    def n_features(self) -> int:
        return self.model.n_features if self.rows is None else self.rows.n_features

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.model.feature_names if self.rows is None else self.rows.names

    @property
    def n_samples(self) -> float:
        rows = self.rows
        if rows and not rows.weighted and rows.options.missing != "drop":
            return rows.n_rows
        total_weight = self.model.n_samples
        return int(total_weight) if total_weight % 1 == 0 else total_weight


class Attribute(Generic[T]):
    """A read-only attribute, computed once for each fit."""

    def __init__(self, compute: Callable[[Fitted], T]) -> None:
        self._compute = compute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> T:
        if estimator is None:
            return self  # type: ignore[return-value]
        fitted = estimator._require_fit()
        if self._name not in fitted.attributes:
            fitted.attributes[self._name] = value = self._compute(fitted)
            if isinstance(value, np.ndarray):
                value.setflags(write=False)
        return fitted.attributes[self._name]

    def __set__(self, estimator: Any, value: Any) -> None:
        raise AttributeError(
            f"{self._name} comes from the fitted model, which cannot be changed. Work on a copy of it; "
            "to store and restore a model, use save() and gpupca.load()."
        )


def _typed(model: Model, values: HostArray | float, reference: HostArray | None = None) -> HostArray:
    return output.typed(values, model.dtype, model.tol, reference)


def _typed_matrix(model: Model, matrix: HostArray) -> HostArray:
    return output.typed_matrix(matrix, model.dtype, model.tol)


def _feature_names(fit: Fitted) -> HostArray:
    if fit.names is None:
        raise AttributeError("feature_names_in_ exists only after a fit on columns that have names.")
    return np.array(fit.names, object)


# In the overloads, T stands for any other input. Given Any or object there, mypy would make every result Any.
class _SetOutput(TransformerMixin):
    """scikit-learn wraps these two methods, so that they follow `set_output`."""

    def transform(self, X: Any) -> Any:
        return self._for_set_output(self._transform(X, None))

    @overload
    def fit_transform(self, X: HostArray, y: Any = None, sample_weight: Any = None) -> HostArray: ...
    @overload
    def fit_transform(self, X: T, y: Any = None, sample_weight: Any = None) -> Any: ...
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit`, then `transform`. It also takes an iterator, which can be read only once."""
        return self._for_set_output(self._fit_transform(X, sample_weight))

    def _for_set_output(self, scores: Any) -> Any:
        """pandas and polars take only arrays on the host."""
        if type(scores) is np.ndarray or _get_output_config("transform", self)["dense"] == "default":
            return scores
        return np.asarray(tensors.to_host(scores))


# Its own `transform` is left unwrapped, since `out` must come back as it is.
class FittedPCA(ClassNamePrefixFeaturesOutMixin, _SetOutput, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    __metadata_request__transform: ClassVar = {"out": UNUSED}
    __metadata_request__inverse_transform: ClassVar = {"out": UNUSED}

    _fitted: Fitted | None = None

    components_ = Attribute(lambda fit: _typed_matrix(fit.model, fit.model.components))
    explained_variance_ = Attribute(lambda fit: _typed(fit.model, fit.model.variances))
    explained_variance_ratio_ = Attribute(lambda fit: _typed(fit.model, fit.model.ratios))
    singular_values_ = Attribute(lambda fit: _typed(fit.model, fit.model.singular_values))
    noise_variance_ = Attribute[float](lambda fit: _typed(fit.model, fit.model.noise_variance).flat[0])
    mean_ = Attribute(lambda fit: _typed(fit.model, fit.model.centre, fit.model.feature_std))
    scale_ = Attribute(lambda fit: None if fit.model.scale is None else _typed(fit.model, fit.model.scale))
    loadings_ = Attribute(lambda fit: _typed_matrix(fit.model, fit.model.loadings))
    n_components_ = Attribute(lambda fit: fit.model.n_components)
    n_samples_ = Attribute(lambda fit: fit.n_samples)
    n_features_in_ = Attribute(lambda fit: fit.n_features)
    feature_names_in_ = Attribute(_feature_names)
    report_ = Attribute(lambda fit: fit.model.report)

    @property
    def model_(self) -> Model:
        """The frozen result, from which every attribute is derived."""
        return self._require_fit().whitened(self.whiten, self.whiten_epsilon)

    @overload
    def transform(self, X: HostArray, out: HostArray | None = None) -> HostArray: ...
    @overload
    def transform(self, X: T, out: Any = None) -> Any: ...
    def transform(self, X: Any, out: Any = None) -> Any:
        """Scores, (n, k), or (n, d) with ZCA. Given `out`, an array or a file's path, it fills and returns that."""
        return super().transform(X) if out is None else self._transform(X, out)

    @overload
    def inverse_transform(self, X: HostArray, out: HostArray | None = None) -> HostArray: ...
    @overload
    def inverse_transform(self, X: T, out: Any = None) -> Any: ...
    def inverse_transform(self, X: Any, out: Any = None) -> Any:
        """Rows in the data's units, (n, d), from scores. Whitening is undone."""
        return inverse_transform(self.model_, X, self._run_options(), out)

    @overload
    def score_samples(self, X: HostArray) -> HostArray: ...
    @overload
    def score_samples(self, X: T) -> Any: ...
    def score_samples(self, X: Any) -> Any:
        """Each row's log-likelihood under probabilistic PCA, (n,)."""
        return self._diagnose(diagnostics.LogLikelihood, X)[:, 0]

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows, without those that missing="drop" leaves out."""
        samples = np.asarray(tensors.to_host(self.score_samples(X)), np.float64)
        if self.model_.missing == "drop":
            samples = samples[~np.isnan(samples)]
        if samples.shape[0] == 0:
            raise ValueError("X has no complete rows, so there is no mean to take. Give at least one.")
        return float(samples.mean())

    @overload
    def hotelling_t2(self, X: HostArray) -> HostArray: ...
    @overload
    def hotelling_t2(self, X: T) -> Any: ...
    def hotelling_t2(self, X: Any) -> Any:
        """Each row's T², (n,): its squared Mahalanobis distance along the components."""
        return self._diagnose(diagnostics.HotellingT2, X)[:, 0]

    @overload
    def squared_residual(self, X: HostArray) -> HostArray: ...
    @overload
    def squared_residual(self, X: T) -> Any: ...
    def squared_residual(self, X: Any) -> Any:
        """Each row's Q, (n,): its squared distance from the components' span, after scaling."""
        return self._diagnose(diagnostics.SquaredResidual, X)[:, 0]

    @overload
    def t2_contributions(self, X: HostArray, out: HostArray | None = None) -> HostArray: ...
    @overload
    def t2_contributions(self, X: T, out: Any = None) -> Any: ...
    def t2_contributions(self, X: Any, out: Any = None) -> Any:
        """Each feature's part in T², (n, d). A row's parts are not negative, and add up to its T²."""
        return self._diagnose(diagnostics.T2Contributions, X, out)

    @overload
    def q_contributions(self, X: HostArray, out: HostArray | None = None) -> HostArray: ...
    @overload
    def q_contributions(self, X: T, out: Any = None) -> Any: ...
    def q_contributions(self, X: Any, out: Any = None) -> Any:
        """Each feature's part in Q, (n, d): the squares of the residual."""
        return self._diagnose(diagnostics.QContributions, X, out)

    def control_limits(self, level: float = 0.99, X: Any = None, corrected: bool = True) -> ControlLimits:
        """The limits `(t2, q)`, each of which a fraction `level` of new Gaussian rows stay within.

        Given `X`, normal rows that the fit has not seen, they are the quantiles of its T² and Q instead.
        `corrected=False` gives the textbook's limit for Q, which takes the sample's variances for the true ones.
        """
        if X is None:
            return control_limits(self.model_, level, corrected)
        model = diagnostics.for_squares(self.model_)
        rows = self._named(X, model.feature_names, model.feature_std)
        return empirical_limits(model, iter_transform(diagnostics.Monitor, model, rows, self._run_options()), level)

    def get_covariance(self) -> HostArray:
        """The covariance that the model gives the data, (d, d), in the data's units."""
        return _typed_matrix(self.model_, ppca.covariance(self._model_for_square()))

    def get_precision(self) -> HostArray:
        """The inverse of `get_covariance()`, over the directions that have any variance."""
        return _typed_matrix(self.model_, ppca.precision(self._model_for_square()))

    def get_whitening_matrix(self) -> HostArray:
        """W such that `(X - mean_) @ W.T` is white: (d, d) with whiten="zca", else (k, d)."""
        model = self._model_for_square() if self.model_.whiten == "zca" else self.model_
        return _typed_matrix(model, model.whitening_matrix())

    def summary(self) -> Importance:
        """Each component's standard deviation, variance and variance ratio. It prints as a table."""
        return Importance.of(self.model_)

    def get_feature_names_out(self, input_features: Any = None) -> HostArray:
        """pca0, pca1, ...; or the features' own names with ZCA, whose scores are in the features' space."""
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
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "raise"
        return tags

    def _require_fit(self) -> Fitted:
        if self._fitted is None:
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call fit first.")
        return self._fitted

    def _run_options(self) -> Options:
        return _cached_options(device=device_name(self.device), memory=self.memory, progress=self.progress)

    def _transform(self, X: Any, out: Any) -> Any:
        model = self.model_
        return transform(model, self._named(X, model.feature_names, model.feature_std, out), self._run_options(), out)

    def _diagnose(self, kind: type[BlockFunction], X: Any, out: Any = None) -> Any:
        model = diagnostics.for_squares(self.model_)
        return apply(kind, model, self._named(X, model.feature_names, model.feature_std, out), self._run_options(), out)

    def _named(self, X: Any, names: tuple[str, ...] | None, std: HostArray | None = None, out: Any = None) -> Any:
        """X, after scikit-learn's warnings and errors about names. Those of files are checked as they open."""
        if names is None and type(X) is np.ndarray:
            return X
        source = open_frame(X, std) if library_of(X) else None
        names_differ = source.feature_names != names if source else names is not None and _is_bare(X)
        if names_differ:
            import pandas  # scikit-learn knows fewer kinds of frame, so it is shown an empty one of these.

            header = pandas.DataFrame(columns=source and source.feature_names)
            validate_data(self, header, reset=False, skip_check_array=True, ensure_2d=False)
        elif source and source.device_id is None and out is None and math.prod(source.shape) <= FEW_VALUES:
            return source.block(ROWS, slice(0, source.shape[0]))  # A small array takes the quickest path.
        return source if source and out is None else X  # `out` is compared with the frame's own memory.

    def _model_for_square(self) -> Model:
        """The model, if a d x d matrix fits in memory."""
        hint = "Use its factors: components_, explained_variance_ and noise_variance_."
        output.require_square(self.n_features_in_, 2, hint)
        return self.model_


def _is_bare(X: Any) -> bool:
    """Whether it is a matrix in memory, which has no place for names."""
    if isinstance(X, (list, tuple)):
        return bool(X) and isinstance(X[0], (list, tuple))
    return isinstance(X, np.ndarray) or is_sparse(X)
