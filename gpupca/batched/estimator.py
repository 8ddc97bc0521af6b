"""BatchedPCA: its parameters, methods and attributes."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import numpy as np

from gpupca import _pickles
from gpupca._types import F32, F64, Array
from gpupca.backends import devices
from gpupca.batched import fit as fitting
from gpupca.batched import result as model
from gpupca.batched import transform as mapping
from gpupca.batched.inputs import Batch, open_batch
from gpupca.batched.plan import uploaded
from gpupca.batched.result import BatchModel, Members
from gpupca.files import PathLike
from gpupca.model import Report, conventions
from gpupca.options import Options
from gpupca.sources import tensors


class NotFitted(ValueError, AttributeError):
    """As scikit-learn's NotFittedError, which would take a second to import."""


def _attribute(compute: Callable[[BatchModel, Members], Array]) -> Any:
    """A read-only array with the batch's leading axes, of the input's kind, made once for each fit."""

    def get(self: "BatchedPCA") -> Any:
        fit = self._require_fit()
        if compute not in self._attributes:
            with fit.home.active():
                if (value := compute(fit, fit.members)) is not None:
                    value = value.reshape((*fit.shape, *value.shape[1:]))
                    # Only NumPy can guard the model's own arrays against writes.
                    value = tensors.rewrap(value if self._like is None else value.copy(), self._like)
            if isinstance(value, np.ndarray):
                value.setflags(write=False)
            self._attributes[compute] = value
        return self._attributes[compute]

    return property(get)


def _typed(fit: BatchModel, values: Array, yardstick: Array | None = None) -> Array:
    narrow = fit.dtype == F32 and conventions.float32_holds(values, fit.tol, yardstick)
    return values.astype(F32 if narrow else F64, copy=False)


def _ratios(members: Members) -> Array:
    total = (members.component_std**2).sum(axis=1) + members.discarded
    return members.component_std**2 / (total + (total == 0))[:, None]


def _count(members: Members) -> Array:
    whole = members.count.astype(np.int64)
    return whole if (whole == members.count).all() else members.count


def _loadings(fit: BatchModel, members: Members) -> Array:
    return (members.axes.mT * members.component_std[:, None]).astype(
        _typed(fit, members.component_std).dtype, copy=False
    )


@dataclass(eq=False)
class BatchedPCA:
    """One PCA for each matrix of a batch, (..., n, d), or of a list of matrices with any numbers of rows.

    It takes `PCA`'s parameters, and each member gets what its own `PCA` would, to the same `tol`.

    Attributes
    ----------
    Arrays have the batch's leading axes, and are of the input's kind, on its device. k is the most components that
    any member has; beyond a member's own `n_components_` its entries and scores are 0.

    components_ : (..., k, d), the axes.
    explained_variance_, explained_variance_ratio_, singular_values_ : (..., k).
    mean_, scale_ : (..., d), what is subtracted from new rows and what they are then divided by (or None).
    loadings_ : (..., d, k), each axis times its standard deviation.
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
    whiten: bool | str = False
    whiten_epsilon: float = 0.0
    missing: str = "raise"
    svd_solver: str = "auto"
    tol: float | None = None
    device: str = "auto"
    memory: int | str | None = None
    progress: bool = False
    random_state: Any = None

    components_ = _attribute(lambda fit, m: m.axes.astype(_typed(fit, np.ones(1)).dtype, copy=False))
    explained_variance_ = _attribute(lambda fit, m: _typed(fit, m.component_std**2))
    explained_variance_ratio_ = _attribute(lambda fit, m: _typed(fit, _ratios(m)))
    singular_values_ = _attribute(lambda fit, m: _typed(fit, m.component_std * (m.count[:, None] - fit.center) ** 0.5))
    noise_variance_ = _attribute(lambda fit, m: _typed(fit, m.discarded / (m.mean.shape[1] - m.components).clip(1)))
    mean_ = _attribute(lambda fit, m: _typed(fit, m.mean if fit.center else 0 * abs(m.mean), m.spread))
    scale_ = _attribute(lambda fit, m: None if m.scale is None else _typed(fit, m.scale))
    loadings_ = _attribute(_loadings)
    n_components_ = _attribute(lambda _, m: m.components)
    n_samples_ = _attribute(lambda _, m: _count(m))
    rung_ = _attribute(lambda _, m: m.precision)

    def __post_init__(self) -> None:
        self._keep(None, None)

    def __getstate__(self) -> dict[str, Any]:
        fitted = self._fitted and {"version": 1, "model": model.to_data(self._fitted)}
        return vars(self) | {"_fitted": fitted, "_attributes": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fitted = _pickles.upgrade(state["_fitted"])
        vars(self).update(state, _fitted=fitted and model.from_data(**fitted["model"]))

    @property
    def n_features_in_(self) -> int:
        return self._require_fit().members.mean.shape[1]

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
        return mapping.transform(self._require_fit(), open_batch(X), self._options(), out)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit`, then `transform`. A row of no weight may hold NaN, and then so do its scores."""
        with devices.Job(X):
            batch, options = uploaded(open_batch(X), self._fit_options())
            fit = self._fit(batch, options, sample_weight)._require_fit()
            return mapping.transform(fit, batch, options, weights=sample_weight)

    def inverse_transform(self, X: Any, out: Any = None) -> Any:
        """Rows in the data's units, (..., rows, d), from scores. Whitening is undone."""
        return mapping.inverse_transform(self._require_fit(), open_batch(X), self._options(), out)

    def save(self, path: PathLike) -> None:
        """Write the models and their parameters to a .npz file, with no pickle, for `gpupca.load`."""
        fit, options = self._require_fit(), self._options()
        whitening = {"whiten": options.whiten, "whiten_epsilon": float(options.whiten_epsilon)}
        model.save(replace(fit, parameters=fit.parameters | whitening), path)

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
        fit = fitting.fit(batch, options, weights)
        if batch.names:
            fit = replace(fit, parameters=fit.parameters | {"feature_names": batch.names})
        with batch.home.active():
            like = tensors.rewrap(batch.home.xp.zeros(1, F32), batch.like)  # The input itself is not kept alive.
        self._keep(fit, None if isinstance(like, np.ndarray) else like)
        return self

    def _keep(self, fit: BatchModel | None, like: Any) -> None:
        self._fitted, self._like, self._attributes = fit, like, dict[Any, Any]()

    def _require_fit(self) -> BatchModel:
        if self._fitted is None:
            raise NotFitted("This BatchedPCA instance is not fitted yet. Call fit first.")
        return self._fitted


def load(path: PathLike) -> BatchedPCA:
    """The estimator in a file from `save` or `gpupca fit --batched -o`. Its attributes are NumPy arrays."""
    stored, estimator = model.load(path), BatchedPCA()
    parameters = {name: value for name, value in stored.parameters.items() if name != "feature_names"}
    estimator.set_params(**parameters)._keep(stored, None)
    return estimator
