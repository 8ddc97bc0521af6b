"""The one migration for pickles of earlier releases, which named private classes.

A pickle now holds plain data. To read an old one, each module that it names is stood in for by one whose classes only
record what they are given. `upgrade` turns those records into version 1 of the plain data, so this file never changes.
"""

import sys
from types import ModuleType
from typing import Any

_OLD_CLASSES = {
    "backends.base": ["Rung"],
    "batched.model": ["BatchModel", "Members"],
    "engine": [],
    "engine.digest": ["Digest"],
    "engine.options": ["Options"],
    "engine.streams": ["Accumulator"],
    "estimators.fitted": ["Fitted"],
    "model.result": ["Model", "Report"],
    "solvers.running": ["Summary"],
    "sources.array": ["ArraySource"],
    "sources.sparse": ["SparseSource"],
    "sources.spool": ["Spool", "_SparseChunk"],
}
_MEMBERS = "axes deviations live mean spread scale discarded count components rung error"
_MODEL_ARRAYS = "axes deviations live discarded discarded_variances mean spread scale"


class Record:
    """An old object: its constructor's arguments, and its attributes."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record


def install() -> None:
    for name, classes in _OLD_CLASSES.items():
        module = sys.modules[f"gpupca.{name}"] = ModuleType(f"gpupca.{name}")
        vars(module).update(dict.fromkeys(classes, Record), __path__=[])


def upgrade(fitted: Any) -> Any:
    """The plain data for what an estimator had learnt. Anything but an old record is left as it is."""
    if not isinstance(fitted, Record):
        return fitted
    if "members" in vars(fitted):
        return {"version": 1, "model": _batch_model(_fields(fitted))}
    model, rows = fitted.arguments
    return {
        "version": 1,
        "model": model and _model(_fields(model)),
        "partial_fit": rows and _partial_fit(_fields(rows)),
    }


def _fields(record: Record) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name != "arguments"}


def _model(old: dict[str, Any]) -> dict[str, Any]:
    """As a model file's settings and arrays."""
    arrays = {name: array for name in _MODEL_ARRAYS.split() if (array := old.pop(name, None)) is not None}
    if old.get("effective_rows") is None:
        old = {name: value for name, value in old.items() if name not in ("rows", "effective_rows")}
    settings = old | {"dtype": old["dtype"].name, "report": _fields(old["report"]), "scaled": "scale" in arrays}
    return {"settings": settings, "arrays": arrays}


def _batch_model(old: dict[str, Any]) -> dict[str, Any]:
    members = zip(_MEMBERS.split(), old.pop("members").arguments, strict=True)
    settings = old | {"dtype": old["dtype"].name, "report": _fields(old["report"])}
    return {"settings": settings, "arrays": {name: array for name, array in members if array is not None}}


def _partial_fit(old: dict[str, Any]) -> dict[str, Any]:
    options = _fields(old["options"])
    options["memory_fraction"] = options.pop("memory_share")
    unchanged = "keeps_rows", "names", "memory", "weighted", "seconds", "pending", "pending_rows", "kept_bytes"
    return {name: old[name] for name in unchanged} | {
        "options": options,
        "mergeable": old["merges"],
        "n_rows": old["rows"],
        "n_features": old["features"],
        "statistics": old["digest"] and _statistics(_fields(old["digest"])),
        "kept": [(_rows(source), weights) for source, weights in old["kept"]],
    }


def _statistics(digest: dict[str, Any]) -> dict[str, Any]:
    summary = _fields(digest["summary"])
    return {
        "size": (digest["rows"], summary["count"], len(summary["origin"]), digest.get("evenness", 1.0)),
        "origin": summary["origin"],
        "offset": summary["offset"],
        "scatter": summary["scatter"],
        "r_factor": summary["root"],
        "bounds": (summary["absolute"], summary["relative"], summary.get("inputs", 0.0), summary["least"]),
        "dtype": digest["dtype"],
        "tol": digest["tol"],
        "precision": digest["rung"].name,
        "device": digest["device"],
    }


def _rows(source: Record) -> Any:
    old = _fields(source)
    if "_parts" in old:  # sparse rows that were in a temporary file
        values, indices = (_rows(part)[0] for part in old["_parts"])
        return old["_kind"]((values, indices, old["_pointers"]), shape=old["shape"])
    return source.arguments[0] if source.arguments else old.get("array", old.get("matrix"))
