"""What an estimator has learnt, and scikit-learn's attributes as views of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np
from sklearn.exceptions import NotFittedError

from gpupca.fit.incremental import IncrementalFit
from gpupca.model import Model, file
from gpupca.options import Options

T = TypeVar("T")
_VERSION = 1  # of the data in a pickle


@dataclass(eq=False)
class Fitted:
    """A model, or rows that are solved when a result is first read, or both.

    An estimator replaces it whole, so a failed fit changes nothing and no attribute can go stale.
    """

    _model: Model | None
    rows: IncrementalFit | None = None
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

    def whitened(self, whiten: Any, epsilon: float) -> Model:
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
    def count(self) -> float:
        rows = self.rows
        all_count_once = rows is not None and not rows.weighted and rows.options.missing != "drop"
        count = rows.n_rows if rows is not None and all_count_once else self.model.n_samples
        return int(count) if count == int(count) else count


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
