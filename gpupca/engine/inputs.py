"""From whatever a user passes to a source or a stream."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpupca.backends.base import Array
from gpupca.sources import foreign
from gpupca.sources.array import ArraySource
from gpupca.sources.base import Source, Stream
from gpupca.sources.frame import first_non_number, library_of, open_frame
from gpupca.sources.shards import Shards
from gpupca.sources.sparse import SparseSource, is_sparse


def is_dask(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ()))


def open_matrix(data: Any, features: Sequence[str] | None = None) -> Source | Stream:
    """A file that names its columns is matched to `features`."""
    if type(data) is np.ndarray and data.dtype != object:
        return ArraySource(data)
    if isinstance(data, (Source, Stream)):
        return data
    if isinstance(data, Iterator):
        return Stream(data)
    if library_of(data):
        return open_frame(data)
    parts = data if isinstance(data, (list, tuple)) and data else [data]
    if is_dask(data) or all(is_dask(part) and part.ndim == 2 and part.shape[1] == parts[0].shape[1] for part in parts):
        from gpupca.sources.distributed import DaskSource

        return DaskSource(np.concatenate(parts) if parts is data else data, open_source)
    if all(isinstance(part, (str, os.PathLike)) for part in parts):
        from gpupca.formats import scan

        return scan(data).matrix(features)
    if callable(getattr(type(data), "matrix", None)):  # what `scan` returns
        return data.matrix(features)
    if parts is data and all(
        len(getattr(part, "shape", ())) == 2 or isinstance(part, (str, os.PathLike)) for part in parts
    ):
        return _shards(parts, features)
    return _array_source(data)


def open_source(data: Any, features: Sequence[str] | None = None) -> Source:
    matrix = open_matrix(data, features)
    if isinstance(matrix, Stream):
        raise TypeError(f"A chunk or shard must be a matrix, not a stream such as {type(data).__name__}.")
    return matrix


def bare(matrix: Source | Stream) -> Any:
    """The NumPy array that it reads, if there is one: small arrays have quicker ways."""
    return matrix.array if type(matrix) is ArraySource and type(matrix.array) is np.ndarray else matrix


def _shards(parts: Sequence[Any], features: Sequence[str] | None) -> Source:
    sources: list[Source] = []
    names = None
    for index, part in enumerate(parts):
        sources.append(source := open_source(part, features or names))
        names = names or source.feature_names
        if names and source.feature_names and tuple(source.feature_names) != tuple(names):
            raise ValueError(
                f"Shard {index} has other column names, or another order, than the shards before it. Reorder it."
            )
    shards = Shards(sources)
    shards.feature_names = names
    return shards


def _array_source(data: Any) -> Source:
    array = foreign.unwrap(data)
    if isinstance(data, (list, tuple)) and data and foreign.unwrap(data[0]) is not None:  # rows, one by one
        data = [foreign.to_host(row) for row in data]
    card = None if array is None else foreign.card(array)
    if array is None:
        array = data if is_sparse(data) or _is_dataset(data) else _host_array(data)
    return SparseSource(array, card) if is_sparse(array) else ArraySource(array, card)


def _is_dataset(data: Any) -> bool:
    """Whether it can be read in parts, where converting it would load the whole."""
    sliceable = all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__"))
    return sliceable and (isinstance(data, np.memmap) or not isinstance(data, (np.ndarray, np.generic)))


def _host_array(data: Any) -> Array:
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        place = np.argwhere(np.ma.getmaskarray(data))[0].tolist()
        raise ValueError(
            f"The input is masked at {place}, and PCA cannot see a mask. Pass X.astype(float).filled(np.nan), "
            'and set missing="mean" or missing="drop".'
        )
    try:
        array = np.asarray(data)
    except ValueError as error:
        lengths = [np.size(row) for row in data]
        odd = next((row for row, length in enumerate(lengths) if length != lengths[0]), None)
        if odd is None:
            raise
        raise ValueError(
            f"The input is ragged: row {odd} has {lengths[odd]} values, but row 0 has {lengths[0]}. "
            "Give every row the same length."
        ) from error
    return _numbers(array) if array.dtype == object and array.ndim == 2 else array


def _numbers(objects: Array) -> Array:
    try:
        return objects.astype(np.float64)
    except (TypeError, ValueError) as error:
        row, column = first_non_number(objects)
        raise type(error)(f"The value at row {row}, column {column} is not a number: {error}") from error


def host_floats(values: Any) -> Array:
    """Weights or divisors, from any library and device. Masked ones become NaN."""
    values = foreign.to_host(values)
    return np.ma.filled(np.asanyarray(values, np.float64), np.nan)


def row_weights(weights: Any, rows: int | None) -> Array | None:
    """Checked float64 weights on the host. A stream's number of rows is not known."""
    if weights is None:
        return None
    weights = host_floats(weights)
    if weights.ndim == 0 and rows is not None:
        weights = np.full(rows, weights)
    if weights.ndim != 1 or rows not in (None, len(weights)):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but there must be one weight for each of the rows ({rows})."
        )
    if not 0 <= weights.min(initial=0) <= weights.max(initial=0) < np.inf:
        bad = np.flatnonzero(~((weights >= 0) & (weights < np.inf)))
        raise ValueError(f"sample_weight[{bad[0]}] is {weights[bad[0]]}, but a weight must be finite and not negative.")
    return weights
