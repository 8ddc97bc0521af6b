"""A fitted PCA: a few arrays, from which all else is derived."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from gpupca._types import Array, DType, HostArray, Whiten
from gpupca.model import conventions
from gpupca.preprocess.steps import Preprocessing


@dataclass(frozen=True)
class Report:
    """How a fit was solved."""

    solver: str
    device: str
    precision: str
    passes: int
    error_estimate: float  # of the worst component, relative to its standard deviation: at most `tol`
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
    """The arrays are on the host. For a batch they have a leading axis of members, and are on its device."""

    components: HostArray  # (k, d), orthonormal rows; float32 only where that keeps the promise
    component_std: HostArray  # (k,)
    is_nonnull: HostArray  # (k,)
    tail_norms: HostArray  # the 1-, 2- and 3-norm of the variances that are left out
    preprocessing: Preprocessing
    n_samples: Array  # the rows' total weight: a number, or (members, 1)
    whiten: Whiten
    whiten_epsilon: float
    dtype: DType  # of results: float32 for float32 data, else float64
    tol: float
    feature_names: tuple[str, ...] | None
    report: Report
    parameters: dict[str, Any] = field(default_factory=dict)  # an estimator's other settings, as JSON values
    tail_variances: HostArray | None = None  # those left out, if the solver found them; any not listed are 0
    n_rows: int = 0  # that have any weight; 0 if the model was saved in format 1
    effective_rows: float | None = None  # Kish's effective sample size; None if the model was saved in format 1
    n_kept: Array = None  # (members,), in a batch: each one's own k

    def __post_init__(self) -> None:
        # Transforms keep copies, so a later write would reach some results and not others.
        own = self.components, self.component_std, self.is_nonnull, self.tail_norms, self.tail_variances
        for array in (*own, self.preprocessing.mean, self.preprocessing.std, self.preprocessing.divisors):
            if isinstance(array, np.ndarray):
                array.setflags(write=False)

    mean = property(attrgetter("preprocessing.mean"))
    feature_std = property(attrgetter("preprocessing.std"))
    scale = property(attrgetter("preprocessing.divisors"))
    center = property(attrgetter("preprocessing.center"))
    missing = property(attrgetter("preprocessing.missing"))

    @property
    def n_components(self) -> int:
        return self.components.shape[-2]

    @property
    def n_features(self) -> int:
        return self.components.shape[-1]

    @property
    def rank(self) -> int:
        """The number of components without the null ones at the end, whose directions are arbitrary."""
        return len(np.trim_zeros(self.is_nonnull, "b"))

    @property
    def is_standardised(self) -> bool:
        """Whether the divisors are the training rows' own standard deviations."""
        return self.scale is not None and bool((self.scale == self.feature_std).any())

    @property
    def centre(self) -> HostArray:
        """The point that the components pass through."""
        return self.mean if self.center else 0 * abs(self.mean)

    @property
    def divisors(self) -> HostArray:
        return np.ones_like(self.mean) if self.scale is None else self.scale

    @property
    def variances(self) -> HostArray:
        return self.component_std**2

    @property
    def total_variance(self) -> Array:
        return self.variances.sum(axis=-1) + self.tail_norms[..., 0]

    @property
    def ratios(self) -> HostArray:
        total = self.total_variance
        return self.variances / (total + (total == 0))[..., None]

    @property
    def singular_values(self) -> HostArray:
        return self.component_std * (self.n_samples - self.center) ** 0.5

    @property
    def noise_variance(self) -> Array:
        n_left_out = self.n_features - (self.n_components if self.n_kept is None else self.n_kept)
        return self.tail_norms[..., 0] / (n_left_out + (n_left_out == 0))

    @property
    def loadings(self) -> HostArray:
        """(d, k): each component times its standard deviation."""
        return self.components.mT * self.component_std[..., None, :]

    @property
    def whitening_scale(self) -> HostArray:
        """What whitening multiplies each score by."""
        return conventions.whitening_scale(self.component_std, self.is_nonnull, self.whiten_epsilon)

    def whitening_matrix(self) -> HostArray:
        """W such that `(X - centre) @ W.T` is white: (d, d) for ZCA, else (k, d)."""
        matrix = self.components * self.whitening_scale[:, None]
        return (self.components.T @ matrix if self.whiten == "zca" else matrix) / self.divisors

    @cached_property
    def suits_float32(self) -> bool:
        """Whether float32 products with the components give every non-null score to about `tol`."""
        scale = np.ones(1) if self.scale is None else self.scale
        sizes = np.concatenate([self.component_std[self.is_nonnull], scale])
        if self.tol < 1e-5 or sizes.min() < 1e-25 or sizes.max() > 1e25:
            return False
        rms = np.hypot(self.feature_std, self.mean - self.centre) / scale
        terms = np.sqrt(np.einsum("ij,ij,j->i", self.components, self.components, rms**2))
        return bool((conventions.float32_suffices(terms, self.component_std, self.tol) | ~self.is_nonnull).all())

    def keep(self, k: int) -> "Model":
        """The same fit with only its first `k` components."""
        top = self.total_variance or 1.0
        powers = np.arange(1, 4)
        sums = (self.tail_norms / top) ** powers + ((self.variances[k:, None] / top) ** powers).sum(axis=0)
        kept = {name: getattr(self, name)[:k].copy() for name in ("components", "component_std", "is_nonnull")}
        if self.tail_variances is not None:
            kept["tail_variances"] = np.append(self.variances[k:], self.tail_variances)
        return replace(self, tail_norms=top * sums ** (1 / powers), **kept)
