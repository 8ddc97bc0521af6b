"""BatchedPCA: its parameters, methods and attributes."""

import pickle
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import numpy as np

from gpupca import _pickles
from gpupca._types import F32, F64, Array, Missing, Whiten
from gpupca.backends import devices
from gpupca.batched import result
from gpupca.batched.fit import fit
from gpupca.batched.inputs import Batch, open_batch
from gpupca.batched.plan import uploaded
from gpupca.batched.result import FittedBatch
from gpupca.batched.transform import apply
from gpupca.files import PathLike
from gpupca.model import Model, Report, conventions
from gpupca.options import Options
from gpupca.sources import tensors
from gpupca.transform.functions import Reconstruction, Scores


class NotFitted(ValueError, AttributeError):
    """As scikit-learn's NotFittedError, which would take a second to import."""


def _attribute(compute: Callable[[Model, FittedBatch], Array]) -> Any:
    """A read-only array with the batch's leading axes, of the input's kind, made once for each fit."""

    def get(self: "BatchedPCA") -> Any:
        fitted = self._require_fit()
        if compute not in self._attributes:
            with fitted.backend.active():
                if (value := compute(fitted.model(), fitted)) is not None:
                    value = value.reshape((*fitted.shape, *value.shape[1:]))
                    # Only NumPy can guard the model's own arrays against writes.
                    value = tensors.rewrap(value if self._like is None else value.copy(), self._like)
            if isinstance(value, np.ndarray):
                value.setflags(write=False)
            self._attributes[compute] = value
        return self._attributes[compute]

    return property(get)


def _typed(model: Model, values: Array, judged: Array = None, reference: Array = None) -> Array:
    """As float32 if the results are, and it holds `judged`, which are the values themselves by default."""
    narrow = model.dtype == F32 and conventions.float32_holds(
        values if judged is None else judged, model.tol, reference
    )
    return values.astype(F32 if narrow else F64, copy=False)


def _as_integers_if_whole(values: Array) -> Array:
    whole = values.astype(np.int64)
    return whole if (whole == values).all() else values


@dataclass(eq=False)
class BatchedPCA:
    """One PCA for each matrix of a batch, (..., n, d), or of a list of matrices with any numbers of rows.

    It takes `PCA`'s parameters, and each member gets what its own `PCA` would, to the same `tol`.

    Attributes
    ----------
    Arrays have the batch's leading axes, and are of the input's kind, on its device. k is the most components that
    any member has; beyond a member's own `n_components_` its entries and scores are 0.

    components_ : (..., k, d), the components.
    explained_variance_, explained_variance_ratio_, singular_values_ : (..., k).
    mean_, scale_ : (..., d), what is subtracted from new rows and what they are then divided by (or None).
    loadings_ : (..., d, k), each component times its standard deviation.
    noise_variance_, n_components_, n_samples_ : (...).
    rung_ : (...), how each member was solved: 0 by stacked products, 1 by stacked SVD, 2 by a fit of its own.
    n_features_in_ : d.
    report_ : how the batch was solved.
    """

    __module__ = "gpupca"  # Pickles then name no private module.

    n_components: Any = None
    _: KW_ONLY
    center: bool = True
    scale: Any = False
    whiten: Whiten = False
    whiten_epsilon: float = 0.0
    missing: Missing = "raise"
    svd_solver: str = "auto"
    tol: float | None = None
    device: str = "auto"
    memory: int | str | None = None
    progress: bool = False
    random_state: Any = None

    components_ = _attribute(lambda model, _: _typed(model, model.components, np.ones(1)))
    explained_variance_ = _attribute(lambda model, _: _typed(model, model.variances))
    explained_variance_ratio_ = _attribute(lambda model, _: _typed(model, model.ratios))
    singular_values_ = _attribute(lambda model, _: _typed(model, model.singular_values))
    noise_variance_ = _attribute(lambda model, _: _typed(model, model.noise_variance))
    mean_ = _attribute(lambda model, _: _typed(model, model.centre, reference=model.feature_std))
    scale_ = _attribute(lambda model, _: None if model.scale is None else _typed(model, model.scale))
    loadings_ = _attribute(lambda model, _: _typed(model, model.loadings, model.component_std))
    n_components_ = _attribute(lambda model, _: model.n_kept)
    n_samples_ = _attribute(lambda model, _: _as_integers_if_whole(model.n_samples[:, 0]))
    rung_ = _attribute(lambda _, fitted: fitted.results.method)

    def __post_init__(self) -> None:
        self._keep(None, None)

    def __getstate__(self) -> dict[str, Any]:
        fitted = self._fitted and {"version": 1, "model": self._fitted.to_data()}
        return vars(self) | {"_fitted": fitted, "_attributes": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fitted = _pickles.upgrade(state["_fitted"])
        vars(self).update(state, _fitted=fitted and FittedBatch.from_data(**fitted["model"]))

    def __dask_tokenize__(self) -> bytes:
        """Dask would tell dataclasses apart by their fields alone, and so take one fit's results for another's."""
        return pickle.dumps(self)

    @property
    def n_features_in_(self) -> int:
        return self._require_fit().results.mean.shape[1]

    @property
    def report_(self) -> Report:
        return self._require_fit().report

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit each member. `sample_weight` is (..., n), (n,) or a list: weights that count rows, or a mask.

        A row of no weight is left out, whatever it holds.
        """
        return self._fit(open_batch(X), self._fit_options(), sample_weight)

    def transform(self, X: Any, out: Any = None) -> Any:
        """Each member's scores under its own model: (..., rows, k), or (..., rows, d) with ZCA; a list for a list.

        Given `out`, an array or a .npy path, it fills and returns that.
        """
        return apply(Scores, self._require_fit(), open_batch(X), self._options(), out)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit`, then `transform`. A row of no weight may hold NaN, and then so do its scores."""
        with devices.Job(X):
            batch, options = uploaded(open_batch(X), self._fit_options())
            fitted = self._fit(batch, options, sample_weight)._require_fit()
            return apply(Scores, fitted, batch, options, weights=sample_weight)

    def inverse_transform(self, X: Any, out: Any = None) -> Any:
        """Rows in the data's units, (..., rows, d), from scores. Whitening is undone."""
        return apply(Reconstruction, self._require_fit(), open_batch(X), self._options(), out)

    def save(self, path: PathLike) -> None:
        """Write the models and their parameters to a .npz file, with no pickle, for `gpupca.load`."""
        fitted = self._require_fit()
        options = self._options()
        whitening = {"whiten": options.whiten, "whiten_epsilon": float(options.whiten_epsilon)}
        replace(fitted, parameters=fitted.parameters | whitening).save(path)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **parameters: Any) -> Self:
        if unknown := parameters.keys() - self.get_params().keys():
            raise ValueError(f"BatchedPCA has no parameter {min(unknown)!r}. It has: {', '.join(self.get_params())}.")
        vars(self).update(parameters)
        return self

    def _options(self, seed: int = 0) -> Options:
        parameters = self.get_params()
        del parameters["random_state"]
        return Options(solver=parameters.pop("svd_solver"), seed=seed, **parameters)

    def _fit_options(self) -> Options:
        seed = 0 if self.random_state is None else int(np.random.default_rng(self.random_state).integers(2**32))
        return self._options(seed)

    def _fit(self, batch: Batch, options: Options, weights: Any) -> Self:
        fitted = fit(batch, options, weights)
        with batch.backend.active():
            like = tensors.rewrap(batch.backend.xp.zeros(1, F32), batch.like)  # The input itself is not kept alive.
        self._keep(fitted, None if isinstance(like, np.ndarray) else like)
        return self

    def _keep(self, fitted: FittedBatch | None, like: Any) -> None:
        self._fitted = fitted
        self._like = like
        self._attributes: dict[object, Any] = {}

    def _require_fit(self) -> FittedBatch:
        if self._fitted is None:
            raise NotFitted("This BatchedPCA instance is not fitted yet. Call fit first.")
        return self._fitted


def load(path: PathLike) -> BatchedPCA:
    """The estimator in a file from `save` or `gpupca fit --batched -o`. Its attributes are NumPy arrays."""
    stored = result.load(path)
    estimator = BatchedPCA()
    parameters = {name: value for name, value in stored.parameters.items() if name != "feature_names"}
    estimator.set_params(**parameters)._keep(stored, None)
    return estimator
