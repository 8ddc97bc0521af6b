"""A fitted batch: a model whose arrays have one more axis, on the device that held the data."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import Array, DType, Missing, Whiten
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import Backend
from gpupca.files import PathLike
from gpupca.model import Model, Report, file
from gpupca.preprocess.steps import Preprocessing
from gpupca.sources import tensors
from gpupca.sources.base import ALL

STACKED_EIGH, STACKED_SVD, INDIVIDUAL_FIT = range(3)  # the values of `rung_`

# In the order of `Results`: each array's key in the file, its shape in components (k) and features (d), and its type.
_ARRAYS = {
    "axes": ("kd", np.float64),
    "deviations": ("k", np.float64),
    "live": ("k", np.bool_),
    "mean": ("d", np.float64),
    "spread": ("d", np.float64),
    "scale": ("d", np.float64),
    "discarded": ("", np.float64),
    "count": ("", np.float64),
    "components": ("", np.int64),
    "rung": ("", np.int8),
    "error": ("", np.float64),
}
_SETTINGS = ("shape", "center", "missing", "tol", "parameters")


class Results(NamedTuple):
    """What was found for each member, along the first axis. Entries beyond a member's own k are 0."""

    components: Array
    component_std: Array
    is_nonnull: Array
    mean: Array
    feature_std: Array
    divisors: Array  # or None
    tail_variance: Array
    n_samples: Array
    n_components: Array
    method: Array  # STACKED_EIGH, STACKED_SVD or INDIVIDUAL_FIT
    error: Array

    @classmethod
    def zeros(cls, xp: Any, n_members: int, k: int, d: int, scaled: bool) -> "Results":
        sizes = {"k": k, "d": d}
        arrays = (
            xp.zeros((n_members, *map(sizes.get, letters)), dtype) if scaled or key != "scale" else None
            for key, (letters, dtype) in _ARRAYS.items()
        )
        return cls(*arrays)

    @classmethod
    def of(cls, model: Model) -> "Results":
        arrays = model.components, model.component_std, model.is_nonnull, model.mean, model.feature_std, model.scale
        numbers = model.tail_norms[0], model.n_samples, model.n_components, INDIVIDUAL_FIT, model.report.error_estimate
        return cls(*(None if value is None else np.asarray(value)[None] for value in (*arrays, *numbers)))

    def narrowed(self, k: int) -> "Results":
        """With room for only `k` components."""
        if k == self.components.shape[1]:
            return self
        return Results._make([array[:, :k].copy() for array in self[:3]] + list(self[3:]))

    def store(self, backend: Backend, places: Array, part: "Results") -> None:
        with backend.active():
            for whole, piece in zip(self, part, strict=True):
                if whole is not None:
                    whole[(places, *map(slice, piece.shape[1:]))] = backend.asarray(piece)


@dataclass(frozen=True, eq=False)
class FittedBatch:
    results: Results  # in the order of the flattened batch
    shape: tuple[int, ...]  # the leading axes
    center: bool
    missing: Missing
    dtype: DType  # of results
    tol: float
    report: Report
    parameters: dict[str, Any] = field(default_factory=dict)  # the estimator's settings, as JSON values

    @property
    def backend(self) -> Backend:
        return devices.backend_of(tensors.device_id(self.results.components))

    def model(
        self, places: Array = ALL, backend: Backend | None = None, whiten: Whiten = False, epsilon: float = 0.0
    ) -> Model:
        """Of these members, on that device."""
        with self.backend.active():
            parts: list[Array] = [None if array is None else array[places] for array in self.results[:-2]]
        if backend:
            parts = [None if part is None else backend.asarray(part) for part in parts]
        components, component_std, is_nonnull, mean, std, divisors, tail_variance, n_samples, n_components = parts
        return Model(
            components=components,
            component_std=component_std,
            is_nonnull=is_nonnull,
            tail_norms=tail_variance[:, None],
            preprocessing=Preprocessing(self.dtype, self.missing, self.center, mean=mean, std=std, divisors=divisors),
            n_samples=n_samples[:, None],
            whiten=whiten,
            whiten_epsilon=epsilon,
            dtype=self.dtype,
            tol=self.tol,
            feature_names=self.parameters.get("feature_names"),
            report=self.report,
            n_kept=n_components,
        )

    def to_data(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        settings |= {"dtype": self.dtype.name, "report": asdict(self.report)}
        arrays = {key: array for key, array in zip(_ARRAYS, self.results, strict=True) if array is not None}
        return {"settings": settings, "arrays": arrays}

    @classmethod
    def from_data(cls, settings: dict[str, Any], arrays: dict[str, Any]) -> "FittedBatch":
        return cls(
            Results(*map(arrays.get, _ARRAYS)),
            tuple(map(int, settings["shape"])),
            bool(settings["center"]),
            settings["missing"],
            np.dtype(settings["dtype"]),
            float(settings["tol"]),
            file.read_report(settings["report"]),
            dict(settings["parameters"]),
        )

    def save(self, path: PathLike) -> None:
        data = self.to_data()
        with self.backend.active():
            arrays = {key: CPU.to_host(array) for key, array in data["arrays"].items()}
        file.write(path, data["settings"], arrays | {file.BATCH_MARK: np.True_})


def load(path: PathLike) -> FittedBatch:
    return file.read(path, _checked, {*_ARRAYS, *_SETTINGS, "dtype", "report", file.BATCH_MARK})


def _checked(settings: dict[str, Any], stored: Any) -> FittedBatch:
    arrays = {key: stored[key] for key in _ARRAYS if key != "scale" or settings["parameters"]["scale"] is not False}
    n_members = int(np.prod(tuple(map(int, settings["shape"]))))
    sizes = dict(zip("mkd", arrays["axes"].shape, strict=True)) | {"m": n_members}
    for key, array in arrays.items():
        letters, dtype = _ARRAYS[key]
        file.check_array(key, array, tuple(sizes[letter] for letter in "m" + letters), np.dtype(dtype).kind)
    file.check_values(settings, arrays)
    if (arrays["count"] <= 1).any():
        raise ValueError("count is not above 1")
    if ((arrays["components"] < 0) | (arrays["components"] > sizes["k"])).any():
        raise ValueError("a number of components is out of range")
    return FittedBatch.from_data(settings, arrays)
