"""A fitted batch: the fields of a model, with one more axis, on the device that held the data."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import Array, DType
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import Backend
from gpupca.batched.inputs import home_of
from gpupca.files import PathLike
from gpupca.model import Model, Report, file
from gpupca.sources import tensors

PRODUCTS, SVD, ALONE = range(3)  # the rungs: stacked products, stacked SVD, and the engine's own fit

# Each array's shape after the axis of members, in components (k) and features (d), and its type.
_FIELDS = {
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


class Members(NamedTuple):
    """As in `Model`, with zeros beyond each member's own number of components."""

    axes: Array
    component_std: Array
    is_nonnull: Array
    mean: Array
    spread: Array
    scale: Array | None
    discarded: Array  # the variance that is left out
    count: Array
    components: Array
    precision: Array
    error: Array

    @classmethod
    def zeros(cls, xp: Any, members: int, k: int, d: int, scaled: bool) -> "Members":
        sizes = {"k": k, "d": d}
        arrays = (
            xp.zeros((members, *map(sizes.get, letters)), dtype) if scaled or name != "scale" else None
            for name, (letters, dtype) in _FIELDS.items()
        )
        return cls(*arrays)

    @classmethod
    def of(cls, model: Model) -> "Members":
        numbers = model.tail_norms[0], model.n_samples, model.n_components, ALONE, model.report.error_estimate
        arrays = (
            model.components,
            model.component_std,
            model.is_nonnull,
            model.mean,
            model.feature_std,
            model.scale,
            *numbers,
        )
        return cls(*(None if array is None else np.asarray(array)[None] for array in arrays))

    def narrowed(self, k: int) -> "Members":
        """With room for only `k` components."""
        if k == self.axes.shape[1]:
            return self
        return self._replace(
            **{name: getattr(self, name)[:, :k].copy() for name in ("axes", "component_std", "is_nonnull")}
        )

    def store(self, home: Backend, places: Array, part: "Members") -> None:
        with home.active():
            for whole, piece in zip(self, part, strict=True):
                if whole is not None and piece is not None:
                    whole[(places, *map(slice, piece.shape[1:]))] = home.asarray(piece)


@dataclass(frozen=True, eq=False)
class BatchModel:
    members: Members  # in the order of the flattened batch
    shape: tuple[int, ...]  # the leading axes
    center: bool
    missing: str
    dtype: DType  # of results
    tol: float
    report: Report
    parameters: dict[str, Any] = field(default_factory=dict)  # the estimator's settings, as JSON values

    @property
    def home(self) -> Backend:
        return home_of(tensors.device_id(self.members.axes))


def save(model: BatchModel, path: PathLike) -> None:
    data = to_data(model)
    with model.home.active():
        arrays = {key: CPU.to_host(array) for key, array in data["arrays"].items()}
    file.write(path, data["settings"], arrays | {file.BATCH_MARK: np.True_})


def to_data(model: BatchModel) -> dict[str, Any]:
    settings = {name: getattr(model, name) for name in _SETTINGS}
    settings |= {"dtype": model.dtype.name, "report": asdict(model.report)}
    arrays = {key: array for key, array in zip(_FIELDS, model.members, strict=True) if array is not None}
    return {"settings": settings, "arrays": arrays}


def load(path: PathLike) -> BatchModel:
    return file.read(path, _from_file, {*_FIELDS, *_SETTINGS, "dtype", "report", file.BATCH_MARK})


def _from_file(settings: dict[str, Any], stored: Any) -> BatchModel:
    arrays = {name: stored[name] for name in _FIELDS if name != "scale" or settings["parameters"]["scale"] is not False}
    shape = tuple(map(int, settings["shape"]))
    sizes = dict(zip("mkd", arrays["axes"].shape, strict=True)) | {"m": int(np.prod(shape))}
    for name, array in arrays.items():
        letters, dtype = _FIELDS[name]
        file.check_array(name, array, tuple(sizes[letter] for letter in "m" + letters), np.dtype(dtype).kind)
    file.check_values(arrays)
    file.check_settings(settings)
    if (arrays["count"] <= 1).any():
        raise ValueError("count is not above 1")
    if ((arrays["components"] < 0) | (arrays["components"] > sizes["k"])).any():
        raise ValueError("components does not match the axes")
    return from_data(settings, arrays)


def from_data(settings: dict[str, Any], arrays: dict[str, Any]) -> BatchModel:
    return BatchModel(
        Members(*map(arrays.get, _FIELDS)),
        tuple(map(int, settings["shape"])),
        bool(settings["center"]),
        str(settings["missing"]),
        np.dtype(settings["dtype"]),
        float(settings["tol"]),
        file.read_report(settings["report"]),
        dict(settings["parameters"]),
    )
