"""What an estimator has learnt, and scikit-learn's attributes as views of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
from sklearn.exceptions import NotFittedError

from gpupca.engine import Accumulator, Options, fitting
from gpupca.model import Model

T = TypeVar("T")


class Fitted:
    """A model, or rows that are solved when a result is first read, or both.

    An estimator replaces it whole, so a failed fit changes nothing and no attribute can go stale.
    """

    def __init__(self, model: Model | None, rows: Accumulator | None = None) -> None:
        self._model, self.rows = model, rows
        self.attributes: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the attributes, which would come back writable, and without rows that a summary can stand for."""
        rows = self.rows
        return Fitted, (self._model, rows.flushed() if rows and rows.pending and not rows.keeps_rows else rows)

    @property
    def model(self) -> Model:
        if self._model is None:
            assert self.rows is not None
            try:
                self._model = fitting.solve(self.rows)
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
        return self.model.n_features if self.rows is None else self.rows.features

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.model.feature_names if self.rows is None else self.rows.names

    @property
    def count(self) -> float:
        rows = self.rows
        all_count_once = rows is not None and not rows.weighted and rows.options.missing != "drop"
        count = rows.rows if rows is not None and all_count_once else self.model.count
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
