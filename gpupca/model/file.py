"""The model file: a .npz of plain arrays, with a version and no pickle."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.backends.base import Array, T
from gpupca.files import PathLike, atomic
from gpupca.model.result import Model, Report

VERSION = 1
BATCH_MARK = "gpupca_batch"  # an entry that only a batch's file has
_SETTINGS = {"count": float, "center": bool, "whiten_epsilon": float, "missing": str, "tol": float}
# Each array's shape, in components (k) and features (d).
_ARRAYS = {
    "axes": "kd",
    "deviations": "k",
    "live": "k",
    "discarded": "3",
    "mean": "d",
    "spread": "d",
    "scale": "d",
}


def save(model: Model, path: PathLike) -> None:
    settings = {name: kind(getattr(model, name)) for name, kind in _SETTINGS.items()}
    settings |= {"whiten": model.whiten, "dtype": model.dtype.name, "feature_names": model.feature_names}
    settings |= {"scaled": model.scale is not None, "report": asdict(model.report), "parameters": model.parameters}
    arrays = {name: array for name in _ARRAYS if (array := getattr(model, name)) is not None}
    write(path, settings, arrays)


def load(path: PathLike) -> Model:
    if holds_batch(path):
        raise ValueError(f"{path} holds a batch of models, not one. Open it in Python with gpupca.load.")
    return read(path, _model)


def holds_batch(path: PathLike) -> bool:
    return read(path, lambda _, stored: BATCH_MARK in stored)


def write(path: PathLike, settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        np.savez(file, gpupca_version=VERSION, settings=np.bytes_(json.dumps(settings)), **arrays)


def read(path: PathLike, build: Callable[[dict[str, Any], Any], T]) -> T:
    """What `build` makes of the file's settings and arrays."""
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                version = int(stored["gpupca_version"])
                if version == VERSION:
                    return build(json.loads(stored["settings"].item()), stored)
        except Exception as error:  # Zip, .npy and JSON parsers fail in many ways on damaged bytes.
            raise ValueError(
                f"{path} is not a gpupca model, or is damaged ({error}). Give a file written by save() or "
                "`gpupca fit -o`, or copy it again."
            ) from error
    raise ValueError(
        f"{path} has model format {version}, and this gpupca reads format {VERSION}. Upgrade gpupca to open it."
    )


def check_array(name: str, array: Array, shape: tuple[int, ...], kind: str) -> None:
    if array.shape != shape or array.dtype.kind != kind:
        raise ValueError(f"{name} has shape {array.shape} and type {array.dtype}")
    if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
        raise ValueError(f"{name} is not finite")


def _model(settings: dict[str, Any], stored: Any) -> Model:
    arrays = {name: stored[name] for name in _ARRAYS if name != "scale" or settings["scaled"]}
    sizes = {"3": 3, **dict(zip("kd", arrays["axes"].shape, strict=True))}
    for name, array in arrays.items():
        check_array(name, array, tuple(sizes[letter] for letter in _ARRAYS[name]), "b" if name == "live" else "f")
    names = settings["feature_names"]
    if names is not None and len(names) != sizes["d"]:
        raise ValueError("the feature names do not match the axes")
    return Model(
        **{"scale": None, **arrays, **{name: kind(settings[name]) for name, kind in _SETTINGS.items()}},
        whiten=settings["whiten"],
        dtype=np.dtype(settings["dtype"]),
        feature_names=None if names is None else tuple(names),
        parameters=dict(settings["parameters"]),
        report=Report(**settings["report"]),
    )
