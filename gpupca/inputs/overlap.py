"""Refuse an `out` that would overwrite any part of the input."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import Array, is_sparse
from gpupca.inputs.arrays import Unmasked, is_dask, is_scan, unlabelled
from gpupca.sources import tensors
from gpupca.sources.base import Source
from gpupca.sources.dataframe import FEW_VALUES, FrameSource, library_of, open_frame


class _File(NamedTuple):
    path: Path
    dataset: str | None = None  # where only one of those in it is meant


class Guard:
    def __init__(self, out: Any) -> None:
        self._out = out
        self._places = [_File(Path(out))] if isinstance(out, (str, os.PathLike)) else list(_places(out))

    def check(self, data: Any) -> Any:
        """Returns the data."""
        for read in _places(data):
            for written in self._places:
                if isinstance(read, _File) and isinstance(written, _File) and _same(read, written):
                    raise ValueError(f"out is {written.path}, which is the input or part of it. Give another name.")
                in_memory = isinstance(read, np.ndarray) and isinstance(written, np.ndarray)
                if read is self._out or (in_memory and np.shares_memory(read, written)):
                    raise ValueError("out shares memory with the input, which would be lost. Give another array.")
        return data


def _same(first: _File, second: _File) -> bool:
    if first.dataset and second.dataset and first.dataset != second.dataset:
        return False
    with suppress(OSError, ValueError):
        return first.path.samefile(second.path)
    return False


def _places(data: Any) -> Iterator[Any]:
    """The arrays, datasets and files that hold it."""
    data = unlabelled(data)
    if isinstance(data, (str, os.PathLike)):
        from gpupca.io.registry import Search

        yield from map(_File, Search(data).files)
    elif (array := tensors.unwrap(data)) is not None or isinstance(data, np.ndarray):
        yield from _of_array(data if array is None else array)
    elif is_dask(data):
        yield from _in_graph([layer for layer in data.dask.layers.values() if layer.is_materialized()])
    elif (parts := _parts(data)) is not None:
        for part in parts:
            yield from _places(part)
    else:
        yield data
        yield from _of_dataset(data)


def _parts(data: Any) -> Iterable[Any] | None:
    """What it is made of, or None if it is no container."""
    if isinstance(data, (list, tuple)):
        return () if data and isinstance(data[0], (int, float)) else data
    if library_of(data) == "pandas" and data.size <= FEW_VALUES:  # Its source is a copy.
        return [column.to_numpy() for _, column in data.items()]
    if library_of(data):
        return [open_frame(data)]
    if is_sparse(data):
        return [data.data] if hasattr(getattr(data, "data", None), "dtype") else ()
    if isinstance(data, FrameSource):
        return (column.read(slice(0, data.shape[0])) for column in data.columns)
    if isinstance(data, Source):
        return [getattr(data, name) for name in ("array", "matrix", "parts", "source", "stack") if hasattr(data, name)]
    if isinstance(data, Unmasked):
        return [data.stored]
    return data.paths if is_scan(data) else None


def _of_array(array: Array) -> Iterator[Any]:
    if is_sparse(array):
        array = array.data
    if not isinstance(array, np.ndarray):  # GPUs and the host share one address space, and this view is never read.
        layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}"}
        array = np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (array.data.ptr, True)}))
    yield array
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename:
            yield _File(Path(array.filename))
        array = array.base


def _of_dataset(data: Any) -> Iterator[_File]:
    match type(data).__module__.partition(".")[0]:
        case "h5py":
            yield _File(Path(data.file.filename), data.name)
        case "tables":
            yield _File(Path(data._v_file.filename), data._v_pathname)
        case "netCDF4":
            yield _File(Path(data.group().filepath()), f"{data.group().path.rstrip('/')}/{data.name}")
        case "zarr":
            store = getattr(data.store, "_store", data.store)  # inside a WrapperStore
            if hasattr(store, "root"):
                yield _File(Path(store.root, data.path))


def _in_graph(node: Any) -> Iterator[Any]:
    """What a Dask graph was given to read. A string in it may be a path."""
    if isinstance(node, (str, os.PathLike)):
        yield _File(Path(node))
    elif hasattr(node, "dtype") and hasattr(node, "shape"):
        yield from _places(node)
    elif isinstance(node, (Mapping, list, tuple)):
        for part in node.values() if isinstance(node, Mapping) else node:
            yield from _in_graph(part)
    elif type(node).__module__.startswith("dask"):
        yield from _in_graph([getattr(node, name, None) for name in ("args", "kwargs", "value")])
