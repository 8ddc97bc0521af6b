"""A fitted PCA: a few host arrays, from which all else is derived."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpupca.backends.base import Array
from gpupca.model import rules


@dataclass(frozen=True)
class Report:
    """How a fit was solved."""

    solver: str
    device: str
    precision: str
    passes: int
    error_estimate: float  # of the worst component, relative to its deviation: at most `tol`
    seconds: float
    krylov_passes: int = 0  # of `passes`, those that the iteration took before it handed over to `solver`

    def __repr__(self) -> str:
        passes = f"{self.passes} pass{'es' * (self.passes != 1)}"
        if self.krylov_passes:
            passes += f" ({self.krylov_passes} by krylov, which then handed over)"
        return (
            f"{self.solver} on {self.device} in {self.precision}: {passes}, "
            f"{self.seconds:.3g} s, estimated error {self.error_estimate:.0e}"
        )


@dataclass(frozen=True, eq=False)
class Model:
    axes: Array  # (k, d), orthonormal rows; float32 only where that keeps the promise
    deviations: Array  # (k,)
    live: Array  # (k,), False for a null component
    discarded: Array  # the 1-, 2- and 3-norm of the variances that are left out
    mean: Array  # (d,), whether or not it is subtracted
    spread: Array  # (d,), each column's standard deviation before scaling
    scale: Array | None  # (d,), divisors
    count: float  # of rows, by weight
    center: bool
    whiten: bool | str
    whiten_epsilon: float
    missing: str
    dtype: np.dtype[Any]  # of results: float32 for float32 data, else float64
    tol: float
    feature_names: tuple[str, ...] | None
    report: Report
    parameters: dict[str, Any] = field(default_factory=dict)  # an estimator's other settings, as JSON values
    discarded_variances: Array | None = None  # those left out, if the solver found them; any not listed are 0
    rows: int = 0  # that have any weight; 0 if the model was saved in format 1
    effective_rows: float | None = None  # Kish's effective sample size; None if the model was saved in format 1

    def __post_init__(self) -> None:
        # Kernels keep copies, so a later write would reach some results and not others.
        for array in (self.axes, self.deviations, self.live, self.discarded, self.mean, self.spread):
            array.setflags(False)
        for array in (self.scale, self.discarded_variances):
            if array is not None:
                array.setflags(False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def n_components(self) -> int:
        return len(self.axes)

    @property
    def n_features(self) -> int:
        return len(self.mean)

    @property
    def rank(self) -> int:
        """The number of components without the null ones at the end, whose axes are arbitrary."""
        return len(np.trim_zeros(self.live, "b"))

    @property
    def is_standardised(self) -> bool:
        """Whether the divisors are the training rows' own deviations."""
        return self.scale is not None and bool((self.scale == self.spread).any())

    @property
    def centre(self) -> Array:
        """The point that the axes pass through."""
        return self.mean if self.center else np.zeros_like(self.mean)

    @property
    def divisors(self) -> Array:
        return np.ones_like(self.mean) if self.scale is None else self.scale

    @property
    def variances(self) -> Array:
        return self.deviations**2

    @property
    def total_variance(self) -> float:
        return float(self.variances.sum() + self.discarded[0])

    @property
    def ratios(self) -> Array:
        return self.variances / (self.total_variance or 1.0)

    @property
    def singular_values(self) -> Array:
        return self.deviations * (self.count - self.center) ** 0.5

    @property
    def noise_variance(self) -> float:
        return float(self.discarded[0]) / max(self.n_features - self.n_components, 1)

    @property
    def loadings(self) -> Array:
        """(d, k): each axis times its deviation."""
        return self.axes.T * self.deviations

    @property
    def gain(self) -> Array:
        """What whitening multiplies each score by."""
        return rules.whitening_gain(np, self.deviations, self.live, self.whiten_epsilon)

    def whitening_matrix(self) -> Array:
        """W such that `(X - centre) @ W.T` is white: (d, d) for ZCA, else (k, d)."""
        matrix = self.axes * self.gain[:, None]
        return (self.axes.T @ matrix if self.whiten == "zca" else matrix) / self.divisors

    @cached_property
    def suits_float32(self) -> bool:
        """Whether float32 products with the axes give every live score to about `tol`."""
        scale = np.ones(1) if self.scale is None else self.scale
        sizes = np.concatenate([self.deviations[self.live], scale])
        if self.tol < 1e-5 or sizes.min() < 1e-25 or sizes.max() > 1e25:
            return False
        spread = np.hypot(self.spread, self.mean - self.centre) / scale
        terms = np.sqrt(np.einsum("ij,ij,j->i", self.axes, self.axes, spread**2))
        return bool((rules.float32_suffices(terms, self.deviations, self.tol) | ~self.live).all())

    def keep(self, count: int) -> "Model":
        """The same fit with only its first `count` components."""
        top = self.total_variance or 1.0
        powers = np.arange(1, 4)
        sums = (self.discarded / top) ** powers + ((self.variances[count:, None] / top) ** powers).sum(axis=0)
        kept = {name: getattr(self, name)[:count].copy() for name in ("axes", "deviations", "live")}
        if self.discarded_variances is not None:
            kept["discarded_variances"] = np.append(self.variances[count:], self.discarded_variances)
        return replace(self, discarded=top * sums ** (1 / powers), **kept)
