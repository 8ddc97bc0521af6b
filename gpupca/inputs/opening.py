"""From whatever a user passes to a source or a stream."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpupca._types import HostArray
from gpupca.inputs import arrays
from gpupca.sources.base import Names, Source, Stream
from gpupca.sources.csr import array_source
from gpupca.sources.dataframe import library_of, names_of, open_frame
from gpupca.sources.dense import ArraySource
from gpupca.sources.shards import Shards
from gpupca.sources.spill import Spool


def open_matrix(data: Any, features: Names = None, fitted_std: HostArray | None = None) -> Source | Stream:
    """A file that names its columns is matched to `features`. Those and `fitted_std` are a fit's."""
    if type(data) is np.ndarray and data.dtype != object:
        return ArraySource(data)
    if isinstance(data, (Source, Stream)):
        return data
    if arrays.is_iterator(data):
        return Stream(data)
    if library_of(data):
        return open_frame(data, fitted_std)
    listed = isinstance(data, (list, tuple)) and bool(data)
    parts = data if listed else [data]
    all_dask = all(arrays.is_dask_frame(part) or arrays.is_dask(arrays.unlabelled(part)) for part in parts)
    if all_dask and (not listed or _can_join(parts)):
        return _dask_source(parts)
    if arrays.is_scan(files := _scan_if_paths(data)):
        return files.matrix(features)
    if listed and all(len(getattr(part, "shape", ())) == 2 or isinstance(part, (str, os.PathLike)) for part in parts):
        return _shards(parts, features)
    return array_source(arrays.as_array(data))


def scanned(data: Any, budget: Callable[[], float]) -> Any:
    """Paths as one scan, suited to the budget, so that every pass of a job reads the same files. All else as it is."""
    if type(data) is not np.ndarray and arrays.is_scan(data := _scan_if_paths(data)):
        data.suit_budget(budget())
    return data


def _scan_if_paths(data: Any) -> Any:
    parts = data if isinstance(data, (list, tuple)) and data else [data]
    if not all(isinstance(part, (str, os.PathLike)) for part in parts):
        return data
    from gpupca.io import scan

    return scan(data)


def chunks(matrix: Source | Stream, features: Names = None, spare: float = 0) -> Iterator[Source]:
    """A stream's chunks, or a source as one chunk. A file's reader may use `spare` bytes to go faster."""
    for chunk in matrix.for_pass(spare) if isinstance(matrix, Stream) else [matrix]:
        if isinstance(chunk, (list, np.ndarray)) and np.shape(chunk[:1]) == (0,):
            continue  # An empty list has no rows, and no number of columns to check.
        if isinstance(chunk, (tuple, list)) and {len(getattr(part, "shape", ())) for part in chunk} >= {1, 2}:
            raise ValueError("A chunk is a pair such as (X, y). Yield X alone: (X for X, y in loader).")
        yield open_source(chunk, features)


def open_source(data: Any, features: Names = None) -> Source:
    matrix = open_matrix(data, features)
    if isinstance(matrix, Source):
        return matrix
    if arrays.is_iterator(data):
        raise TypeError(f"A chunk or shard must be a matrix, not a stream such as {type(data).__name__}.")
    parts = list(map(Spool().keep, matrix))  # A text file can be read only from its start.
    if not parts:
        raise ValueError(f"{data} has no rows.")
    return Shards(parts, matrix.feature_names)


def bare(matrix: Source | Stream) -> Any:
    """The NumPy array that it reads, if there is one: small arrays have quicker ways."""
    return matrix.array if type(matrix) is ArraySource and type(matrix.array) is np.ndarray else matrix


def _can_join(parts: Sequence[Any]) -> bool:
    """Whether they are matrices that Dask can join without changing a value."""
    kinds = {(part.ndim, part.shape[-1:], getattr(part, "dtype", None) in (np.int64, np.uint64)) for part in parts}
    return len(kinds) == 1 and parts[0].ndim == 2


def _dask_source(parts: Sequence[Any]) -> Source:
    from gpupca.sources.dask import DaskSource

    names = common_names([names_of(part) if arrays.is_dask_frame(part) else None for part in parts], "Shard")
    numbers = [arrays.dask_numbers(arrays.unlabelled(part)) for part in parts]
    source = DaskSource(np.concatenate(numbers) if len(numbers) > 1 else numbers[0], open_source)
    source.feature_names = names
    return source


def _shards(parts: Sequence[Any], features: Names) -> Source:
    sources: list[Source] = []
    for part in parts:
        sources.append(open_source(part, features))
        features = features or sources[-1].feature_names
    names = common_names([source.feature_names for source in sources], "Shard")
    return Shards(sources, names)


def common_names(each: Sequence[Names], part: str) -> tuple[str, ...] | None:
    """The column names of those shards or matrices that have any."""
    first = next((tuple(names) for names in each if names), None)
    for index, names in enumerate(each):
        if names and tuple(names) != first:
            raise ValueError(
                f"{part} {index} has other column names, or another order, than those before it. Reorder it."
            )
    return first


def check_names(names: Names, fitted: Names) -> None:
    """The caller has checked that there are as many of each."""
    if names is not None and fitted is not None and tuple(names) != tuple(fitted):
        at = next(index for index, name in enumerate(names) if name != fitted[index])
        raise ValueError(
            f"Column {at} is {names[at]!r}, but in the fit it was {fitted[at]!r}. Put the columns in the fit's order."
        )


def row_weights(weights: Any, rows: int | None) -> HostArray | None:
    """Checked float64 weights on the host. A stream's number of rows is not known."""
    if weights is None:
        return None
    weights = arrays.host_floats(weights)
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
