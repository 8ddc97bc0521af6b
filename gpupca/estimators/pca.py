"""PCA and IncrementalPCA: their parameters, and the ways to fit them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from numbers import Integral
from operator import attrgetter
from types import MethodType
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils.metadata_routing import UNUSED

from gpupca import model
from gpupca._types import F32, HostArray, Missing, SolverName, Whiten, storage_eps
from gpupca.backends import devices
from gpupca.estimators.base import Attribute, Fitted, FittedPCA
from gpupca.files import PathLike
from gpupca.fit.incremental import IncrementalFit
from gpupca.fit.run import fit
from gpupca.inputs.arrays import is_scan
from gpupca.model.selection import reduced
from gpupca.options import Options
from gpupca.sources import tensors
from gpupca.transform.after_fit import add_transform, fit_transform

NComponents: TypeAlias = float | np.integer[Any] | Literal["mle"] | None
SvdSolver: TypeAlias = SolverName | Literal["auto", "randomized", "arpack"]
RandomState: TypeAlias = int | np.random.RandomState | np.random.Generator | None

# The options on which the statistics of partial_fit depend, and those that may change between its calls.
_FIXED = ("n_components", "center", "scale", "missing", "solver", "tol")
_FREE = ("whiten", "whiten_epsilon", "device", "memory", "progress", "seed")
_parameters = attrgetter("center", "scale", "missing", "svd_solver", "tol", *_FREE[:-1])
# Not saved: the model holds these itself, or they describe one machine.
_CARRIED = ("center", "missing", "whiten", "whiten_epsilon")
_LOCAL = ("device", "memory", "progress")


class RowsNotKept(ValueError, AttributeError):
    """`partial_fit` cannot go on from this model."""


class _WhileRowsAreKept:
    """A method that is absent where it cannot work, which is how scikit-learn's tools find that out."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, estimator: "PCA | None", owner: type | None = None) -> Callable[..., "PCA"]:
        if estimator is None:
            return self._method
        if estimator._fitted is not None and estimator._fitted.rows is None:
            raise RowsNotKept(
                "partial_fit cannot go on from PCA.fit or gpupca.load, which keep the components but not the rest "
                "of the data. Give all the rows to partial_fit, or start with IncrementalPCA.fit; to stop and "
                "resume, pickle the estimator."
            )
        return MethodType(self._method, estimator)


class PCA(FittedPCA):
    """Principal component analysis, exact to `tol` on any shape of data, on the CPU or a GPU.

    Parameters
    ----------
    n_components : a count, a fraction of the variance in (0, 1), "mle", or None for all.
    center : whether to subtract each feature's mean.
    scale : True for unit variance, or one divisor per feature.
    whiten : True for scores of unit variance, or "zca" to rotate those back into the features' space.
    whiten_epsilon : added to each variance before whitening.
    missing : for NaN, "raise", "drop" the row, or fill in the feature's "mean".
    svd_solver : "auto", "covariance_eigh", "gram", "full" or "krylov" (also "randomized" and "arpack").
    tol : the relative accuracy of each component. None or 0 gives 1e-4 for float32 and small types, else 1e-8.
    device : "auto", "cpu", "cuda", one GPU as in "cuda:1", or several: "cuda:all" or a list such as [0, 2].
    memory : the most working memory, in bytes or as in "2GB". None gives a fraction of what is free.
    progress : whether to show a progress bar.
    random_state : an int, RandomState or Generator, which starts the Krylov solver. None is a fixed seed.
    copy, iterated_power, n_oversamples, power_iteration_normalizer : accepted for scikit-learn's sake, and unused.

    Attributes
    ----------
    components_ : (k, d), orthonormal rows.
    explained_variance_, explained_variance_ratio_, singular_values_ : (k,).
    mean_, scale_ : (d,), what is subtracted from new rows and what they are then divided by (or None).
    loadings_ : (d, k), each component times its standard deviation.
    noise_variance_ : the variance left out, over d - k.
    n_components_, n_samples_, n_features_in_, feature_names_in_ : as in scikit-learn.
    report_ : how the fit was solved.
    """

    __module__ = "gpupca"  # Pickles then name no private module.

    def __init__(
        self,
        n_components: NComponents = None,
        *,
        center: bool = True,
        scale: bool | ArrayLike = False,
        whiten: Whiten = False,
        whiten_epsilon: float = 0.0,
        missing: Missing = "raise",
        svd_solver: SvdSolver = "auto",
        tol: float | None = None,
        device: str | Sequence[int | str] = "auto",
        memory: int | str | None = None,
        progress: bool = False,
        random_state: RandomState = None,
        copy: bool = True,
        iterated_power: int | Literal["auto"] = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: Literal["auto", "QR", "LU", "none"] = "auto",
    ) -> None:
        self.n_components = n_components
        self.center = center
        self.scale = scale
        self.whiten = whiten
        self.whiten_epsilon = whiten_epsilon
        self.missing = missing
        self.svd_solver = svd_solver
        self.tol = tol
        self.random_state = random_state
        self.device = device
        self.memory = memory
        self.progress = progress
        self.copy = copy
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit X, (n, d), and forget any earlier fit. A row of weight 2 counts as that row twice."""
        keeps_none = _is_zero(self.n_components)
        fitted = fit(X, self._options(1 if keeps_none else self.n_components), sample_weight)
        self._fitted = Fitted(fitted.keep(0) if keeps_none else fitted)
        return self

    def _fit_transform(self, X: Any, weights: Any) -> Any:
        keeps_none = _is_zero(self.n_components)
        fitted, scores = fit_transform(X, self._options(1 if keeps_none else self.n_components), weights)
        if keeps_none:
            with devices.backend_of(tensors.device_id(scores)).active():
                scores = 0 * scores if fitted.whiten == "zca" else scores[:, :0]
            fitted = fitted.keep(0)
        self._fitted = Fitted(fitted)
        return scores

    @_WhileRowsAreKept
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, any number at a time. The result is that of one fit of them all, solved when first read."""
        return self._add(X, sample_weight)

    def merge(self, *others: "PCA") -> Self:
        """Add the rows that other estimators were given by `partial_fit`, in this process or any other.

        They need the same parameters and columns, and are left unchanged. The result is that of one fit of all rows.
        """
        options = self._options(self.n_components)
        rows = IncrementalFit(options)
        for fitted in filter(None, [self._fitted, *(other._fitted for other in others)]):
            if fitted.rows is None:
                raise RowsNotKept(
                    "merge cannot use a model from PCA.fit or gpupca.load, which keep the components but not the rest "
                    "of the data. Build each part with partial_fit or IncrementalPCA.fit, and send it by pickle."
                )
            rows = rows.merge(_continued(fitted.rows, options, "between the estimators to merge"))
        if rows.n_features:
            self._fitted = Fitted(None, rows)
        return self

    def keep(self, n_components: NComponents) -> Self:
        """A new estimator with only the first components of this one: a count, a fraction or "mle"."""
        if n_components is None:
            n_components = self.n_components_
        Options(n_components)  # Refuses what is none of those.
        rows = self._require_fit().rows
        rows = rows and replace(rows, options=replace(rows.options, n_components=n_components))
        smaller = clone(self).set_params(n_components=n_components)
        smaller._fitted = Fitted(reduced(self.model_, n_components), rows)
        return smaller

    def save(self, path: PathLike) -> None:
        """Write the model and its parameters to a .npz file, with no pickle, for `gpupca.load`."""
        given = {name: np.asarray(tensors.to_host(value)) for name, value in self.get_params(deep=False).items()}
        parameters = {
            name: value.item()
            for name, value in given.items()
            if name not in _CARRIED + _LOCAL and not value.ndim and (value.dtype != object or value.item() is None)
        }
        parameters["incremental"] = isinstance(self, IncrementalPCA)
        model.save(replace(self.model_, parameters=parameters), path)

    def _options(self, n_components: NComponents) -> Options:
        values = (n_components, *_parameters(self), _seed(self.random_state))
        try:  # A tensor of divisors would be a cache's key by its identity, not its values.
            return (_checked_options if isinstance(self.scale, bool) else _checked_options.__wrapped__)(*values)
        except TypeError:  # Nor can a list of GPUs be a key.
            return _checked_options.__wrapped__(*values)

    def _add(self, X: Any, weights: Any) -> Self:
        options = self._options(self.n_components)
        before = self._fitted.rows if self._fitted else None
        if before is None:
            rows = IncrementalFit(options, mergeable=True).add(X, weights)
        else:
            X = self._named(X, before.names)
            _check_width(self, X, before.n_features)
            rows = _continued(before, options).add(X, weights)
        if isinstance(options.n_components, Integral) and 0 < rows.n_features < int(options.n_components):
            raise ValueError(
                f"n_components={options.n_components} invalid for n_features={rows.n_features}. "
                f"Ask for {rows.n_features} or fewer."
            )
        if rows.n_features:
            self._fitted = Fitted(None, rows)
        return self


class IncrementalPCA(PCA):
    """`PCA` whose `fit` also keeps what `partial_fit` needs to go on. Both are exact.

    It takes `PCA`'s parameters and `batch_size`, which is unused: blocks are sized by `memory`, and the result
    does not depend on them. It has `PCA`'s attributes, `n_samples_seen_`, `var_` and `batch_size_`.
    """

    __module__ = "gpupca"
    batch_size: int | None
    __metadata_request__partial_fit: ClassVar = {"check_input": UNUSED}

    n_samples_seen_ = Attribute(lambda fit: fit.n_samples)
    mean_ = Attribute[HostArray](lambda fit: fit.model.centre)
    var_ = Attribute[HostArray](lambda fit: fit.model.feature_std**2 * (1 - 1 / fit.model.n_samples))

    def __init__(
        self,
        n_components: NComponents = None,
        *,
        center: bool = True,
        scale: bool | ArrayLike = False,
        whiten: Whiten = False,
        whiten_epsilon: float = 0.0,
        missing: Missing = "raise",
        svd_solver: SvdSolver = "auto",
        tol: float | None = None,
        device: str | Sequence[int | str] = "auto",
        memory: int | str | None = None,
        progress: bool = False,
        random_state: RandomState = None,
        copy: bool = True,
        batch_size: int | None = None,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    @property
    def batch_size_(self) -> int:
        default = 5 * self.n_features_in_  # scikit-learn's. It comes first, since it raises before a fit.
        return self.batch_size or default

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit X, (n, d), and forget any earlier fit. `partial_fit` can then add to it."""
        rows = IncrementalFit(self._options(self.n_components), mergeable=True).add(X, sample_weight)
        self._fitted = Fitted(rows.model(), rows)
        return self

    def _fit_transform(self, X: Any, weights: Any) -> Any:
        empty = IncrementalFit(self._options(self.n_components), mergeable=True)
        rows, fitted, scores = add_transform(empty, X, weights)
        self._fitted = Fitted(fitted, rows)
        return scores

    @_WhileRowsAreKept
    def partial_fit(self, X: Any, y: Any = None, check_input: bool = True, sample_weight: Any = None) -> Self:
        """Add rows, any number at a time. They are always checked, whatever `check_input` says."""
        return self._add(X, sample_weight)


def load(path: PathLike) -> PCA:
    """The estimator in a file from `save` or `gpupca fit -o`. It runs on whatever device is here."""
    stored = model.load(path)
    estimator = IncrementalPCA() if stored.parameters.get("incremental") else PCA()
    # A file from the command line has no parameters but those that its model shows.
    shown = {name: getattr(stored, name) for name in _CARRIED}
    shown |= {"n_components": stored.n_components, "scale": _scale_of(stored), "tol": stored.tol}
    known = estimator.get_params()
    estimator.set_params(**{name: value for name, value in (shown | stored.parameters).items() if name in known})
    estimator._fitted = Fitted(stored)
    return estimator


def _scale_of(stored: model.Model) -> bool | HostArray:
    if stored.scale is None:
        return False
    is_constant = (stored.scale == 1) & (stored.feature_std <= storage_eps(F32) * abs(stored.mean))
    return True if (is_constant | (stored.scale == stored.feature_std)).all() else stored.scale.copy()


@lru_cache(maxsize=256, typed=True)
def _checked_options(*values: Any) -> Options:
    return Options(**dict(zip(_FIXED + _FREE, values, strict=True)))


def _is_zero(n_components: object) -> bool:
    """scikit-learn allows no components at all, as the baseline when likelihoods are compared."""
    return n_components is not False and isinstance(n_components, (int, np.integer)) and n_components == 0


def _seed(random_state: RandomState) -> int:
    if random_state is None:
        return 0
    if isinstance(random_state, (np.random.RandomState, np.random.Generator)):
        return int.from_bytes(random_state.bytes(4))
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        return int(random_state)
    raise ValueError(
        f"random_state must be None, an integer of 0 or more, a RandomState or a Generator, not {random_state!r}."
    )


def _continued(rows: IncrementalFit, options: Options, when: str = "between calls to partial_fit") -> IncrementalFit:
    if options is rows.options:
        return rows
    for name in _FIXED:
        was, now = getattr(rows.options, name), getattr(options, name)
        if not np.array_equal(was, now):
            raise ValueError(
                f"{name.replace('solver', 'svd_solver')} has changed from {was!r} to {now!r} {when}. "
                "Set it back, or start again with a new estimator."
            )
    return replace(rows, options=options)


def _check_width(estimator: PCA, X: Any, n_features: int) -> None:
    shape: Any = getattr(X, "shape", ())
    if len(shape) == 2 and shape[1] != n_features and not is_scan(X):
        raise ValueError(
            f"X has {shape[1]} features, but {type(estimator).__name__} is expecting {n_features} features as input. "
            "Give every chunk the same columns."
        )
