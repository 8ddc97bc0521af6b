"""The model file: a .npz of plain arrays, with a version and no pickle.

Format 1 is format 2 without the optional keys. Any later addition is an optional key too, whose absence means "off".
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args

import numpy as np

from gpupca._types import Array, Missing, T
from gpupca.files import PathLike, atomic
from gpupca.model.model import Model, Report
from gpupca.preprocess.steps import Preprocessing

VERSION = 2
BATCH_MARK = "gpupca_batch"  # an entry that only a batch's file has
_CHOICES = {
    "center": (True, False),
    "whiten": (True, False, "zca"),
    "missing": get_args(Missing),
    "dtype": ("float32", "float64"),
}
_RANGES = {"count": (math.nextafter(1, 2), 1e300), "whiten_epsilon": (0, math.inf), "tol": (0, 1)}
_RANGES |= {"rows": (1, 1e300), "effective_rows": (0.5, 1e300)}
_MAX_STD = 1e151  # more than a fit accepts
# By its key in the file: each array's field, and its shape in components (k), features (d) and those left out (t).
_ARRAYS = {
    "axes": ("components", "kd"),
    "deviations": ("component_std", "k"),
    "live": ("is_nonnull", "k"),
    "discarded": ("tail_norms", "3"),
    "discarded_variances": ("tail_variances", "t"),
    "mean": ("preprocessing.mean", "d"),
    "mean_remainder": ("preprocessing.mean_remainder", "d"),
    "spread": ("preprocessing.std", "d"),
    "scale": ("preprocessing.divisors", "d"),
}
_OPTIONAL_ARRAYS = "discarded_variances", "mean_remainder"
_KEYS = {*_CHOICES, *_RANGES, *_ARRAYS, "feature_names", "scaled", "report", "parameters"}


def save(model: Model, path: PathLike) -> None:
    write(path, **to_data(model))


def to_data(model: Model) -> dict[str, Any]:
    """The settings and arrays of its file, under the file's own keys."""
    settings = {
        "count": float(model.n_samples),
        "center": bool(model.center),
        "missing": model.missing,
        "scaled": model.scale is not None,
        "whiten": model.whiten,
        "whiten_epsilon": float(model.whiten_epsilon),
        "tol": float(model.tol),
        "dtype": model.dtype.name,
        "feature_names": model.feature_names,
        "report": asdict(model.report),
        "parameters": model.parameters,
    }
    if model.effective_rows is not None:
        settings |= {"rows": int(model.n_rows), "effective_rows": float(model.effective_rows)}
    arrays = {key: attrgetter(name)(model) for key, (name, _) in _ARRAYS.items()}
    return {"settings": settings, "arrays": {key: array for key, array in arrays.items() if array is not None}}


def from_data(settings: dict[str, Any], arrays: dict[str, Any]) -> Model:
    dtype = np.dtype(settings["dtype"])
    names = settings["feature_names"]
    divisors = arrays.get("scale")
    preprocessing = Preprocessing(
        storage_dtype=dtype,
        missing=settings["missing"],
        center=bool(settings["center"]),
        scale=False if divisors is None else divisors,
        mean=arrays["mean"],
        mean_remainder=arrays.get("mean_remainder"),
        std=arrays["spread"],
        divisors=divisors,
    )
    return Model(
        components=arrays["axes"],
        component_std=arrays["deviations"],
        is_nonnull=arrays["live"],
        tail_norms=arrays["discarded"],
        tail_variances=arrays.get("discarded_variances"),
        preprocessing=preprocessing,
        n_samples=float(settings["count"]),
        n_rows=settings.get("rows", 0),
        effective_rows=settings.get("effective_rows"),
        whiten=settings["whiten"],
        whiten_epsilon=float(settings["whiten_epsilon"]),
        dtype=dtype,
        tol=float(settings["tol"]),
        feature_names=None if names is None else tuple(names),
        parameters=dict(settings["parameters"]),
        report=read_report(settings["report"]),
    )


def load(path: PathLike) -> Model:
    if holds_batch(path):
        raise ValueError(f"{path} holds a batch of models, not one. Open it in Python with gpupca.load.")
    return read(path, _model, _KEYS)


def holds_batch(path: PathLike) -> bool:
    with _opened(path) as stored:
        return BATCH_MARK in stored


def write(path: PathLike, settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        np.savez(file, gpupca_version=VERSION, settings=np.bytes_(json.dumps(settings)), **arrays)


def read(path: PathLike, build: Callable[[dict[str, Any], Any], T], keys: set[str]) -> T:
    """What `build` makes of the file's settings and arrays, whose names must be among `keys`."""
    with _opened(path) as stored:
        version = int(stored["gpupca_version"])
        problem = f"model format {version}, and this gpupca reads formats 1 to {VERSION}"
        if 1 <= version <= VERSION:
            settings = json.loads(stored["settings"].item())
            unknown = {*settings, *stored} - keys - {"gpupca_version", "settings"}
            if not unknown:
                return build(settings, stored)
            problem = f"the key {min(unknown)!r:.40}, which this gpupca does not know"
    raise ValueError(f"{path} has {problem}. Upgrade gpupca to open it.")


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                _check_size(path, stored)
                yield stored
        except Exception as error:  # Zip, .npy and JSON parsers fail in many ways on damaged bytes.
            raise ValueError(
                f"{path} is not a gpupca model, or is damaged ({error}). Give a file written by save() or "
                "`gpupca fit -o`, or copy it again."
            ) from error


def _check_size(path: PathLike, stored: Any) -> None:
    """A model hardly shrinks when it is compressed. NumPy stops where an entry ends, whatever its header claims."""
    size = sum(entry.file_size for entry in stored.zip.infolist())
    if size > max(2**26, 100 * Path(path).stat().st_size):
        raise ValueError(f"it unpacks to {size:,} bytes")


def _model(settings: dict[str, Any], stored: Any) -> Model:
    absent = {key for key in _OPTIONAL_ARRAYS if key not in stored} | (set() if settings["scaled"] else {"scale"})
    arrays = {key: stored[key] for key in _ARRAYS if key not in absent}
    k, d = arrays["axes"].shape
    tail = arrays.get("discarded_variances", np.zeros(0))
    sizes = {"3": 3, "k": k, "d": d, "t": min(tail.size, d - k)}
    for key, array in arrays.items():
        check_array(key, array, tuple(map(sizes.get, _ARRAYS[key][1])), "b" if key == "live" else "f")
    if (np.diff(tail, append=0) > 0).any():
        raise ValueError("discarded_variances do not fall towards 0")
    check_values(settings, arrays)
    names = settings["feature_names"]
    if names is not None and (not isinstance(names, list) or list(map(type, names)) != [str] * d):
        raise ValueError("the feature names do not match the components")
    return from_data(settings, arrays)


def check_array(key: str, array: Array, shape: tuple[int | None, ...], kind: str) -> None:
    if array.shape != shape or array.dtype.kind != kind or (kind == "f" and array.dtype not in ("f4", "f8")):
        raise ValueError(f"{key} has shape {array.shape} and type {array.dtype}")
    if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
        raise ValueError(f"{key} is not finite")


def check_values(settings: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Of one model, or of a batch, which has fewer settings."""
    for key in ("deviations", "discarded", "spread"):
        if (arrays[key] < 0).any():
            raise ValueError(f"{key} is negative")
    if float(arrays["deviations"].max(initial=0)) > _MAX_STD:
        raise ValueError("the variances overflow")
    if "scale" in arrays and (arrays["scale"] <= 0).any():
        raise ValueError("scale is not positive")
    with np.errstate(over="ignore"):
        lengths = np.einsum("...j,...j->...", arrays["axes"], arrays["axes"], dtype=np.float64)
    if not np.allclose(lengths[arrays["live"]], 1, atol=0.01):
        raise ValueError("axes has a row that is not of unit length")
    wrong = [key for key, choices in _CHOICES.items() if key in settings and settings[key] not in choices]
    wrong += [key for key, (low, high) in _RANGES.items() if key in settings and not low <= settings[key] < high]
    if wrong:
        raise ValueError(f"{wrong[0]} is {settings[wrong[0]]!r:.40}")


def read_report(stored: dict[str, Any]) -> Report:
    types: dict[str, Any] = {field.name: field.type for field in fields(Report)}
    report = Report(**{name: types[name](value) for name, value in stored.items()})
    if not (repr(report).isprintable() and math.isfinite(report.error_estimate + report.seconds)):
        raise ValueError("its report cannot be shown")
    return report
