"""From whatever a user passes to a source or a stream."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpupca._types import Array, is_sparse
from gpupca.inputs.arrays import as_array, dask_numbers, host_floats, is_dask, is_dask_frame, is_iterator, unlabelled
from gpupca.sources import tensors
from gpupca.sources.base import Source, Stream
from gpupca.sources.csr import SparseSource
from gpupca.sources.dataframe import library_of, names_of, open_frame
from gpupca.sources.dense import ArraySource
from gpupca.sources.shards import Shards
from gpupca.sources.spill import Spool


def open_matrix(data: Any, features: Sequence[str] | None = None, spread: Array | None = None) -> Source | Stream:
    """A file that names its columns is matched to `features`. Those and their `spread` are a fit's."""
    if type(data) is np.ndarray and data.dtype != object:
        return ArraySource(data)
    if isinstance(data, (Source, Stream)):
        return data
    if is_iterator(data):
        return Stream(data)
    if library_of(data):
        return open_frame(data, spread)
    listed = isinstance(data, (list, tuple)) and bool(data)
    parts = data if listed else [data]
    if all(is_dask_frame(part) or is_dask(unlabelled(part)) for part in parts) and (not listed or _stack(parts)):
        return _dask_source(parts)
    if all(isinstance(part, (str, os.PathLike)) for part in parts):
        from gpupca.io import scan

        return scan(data).matrix(features)
    if callable(getattr(type(data), "matrix", None)):  # what `scan` returns
        return data.matrix(features)
    if listed and all(len(getattr(part, "shape", ())) == 2 or isinstance(part, (str, os.PathLike)) for part in parts):
        return _shards(parts, features)
    array = as_array(data)
    return (SparseSource if is_sparse(array) else ArraySource)(array, tensors.device_id(array))


def scanned(data: Any, budget: Callable[[], float]) -> Any:
    """Paths as one scan, suited to the budget, so that every pass of a job reads the same files. All else as it is."""
    parts = data if isinstance(data, (list, tuple)) and data else [data]
    if all(isinstance(part, (str, os.PathLike)) for part in parts):
        from gpupca.io import scan

        data = scan(data)
    if hasattr(type(data), "suit_budget"):  # what `scan` returns
        data.suit_budget(budget())
    return data


def chunks(matrix: Source | Stream, features: Sequence[str] | None = None, spare: float = 0) -> Iterator[Source]:
    """A stream's chunks, or a source as one chunk. A file's reader may use `spare` bytes to go faster."""
    for chunk in matrix.for_pass(spare) if isinstance(matrix, Stream) else [matrix]:
        if isinstance(chunk, (list, np.ndarray)) and np.shape(chunk[:1]) == (0,):
            continue  # An empty list has no rows, and no number of columns to check.
        if isinstance(chunk, (tuple, list)) and {len(getattr(part, "shape", ())) for part in chunk} >= {1, 2}:
            raise ValueError("A chunk is a pair such as (X, y). Yield X alone: (X for X, y in loader).")
        yield open_source(chunk, features)


def open_source(data: Any, features: Sequence[str] | None = None) -> Source:
    matrix = open_matrix(data, features)
    if isinstance(matrix, Source):
        return matrix
    if is_iterator(data):
        raise TypeError(f"A chunk or shard must be a matrix, not a stream such as {type(data).__name__}.")
    parts = list(map(Spool().keep, matrix))  # A text file can be read only from its start.
    if not parts:
        raise ValueError(f"{data} has no rows.")
    source = Shards(parts)
    source.feature_names = matrix.feature_names
    return source


def bare(matrix: Source | Stream) -> Any:
    """The NumPy array that it reads, if there is one: small arrays have quicker ways."""
    return matrix.array if type(matrix) is ArraySource and type(matrix.array) is np.ndarray else matrix


def _stack(parts: Sequence[Any]) -> bool:
    """Whether they are matrices that Dask can join without changing a value."""
    kinds = {(part.ndim, part.shape[-1:], getattr(part, "dtype", None) in (np.int64, np.uint64)) for part in parts}
    return len(kinds) == 1 and parts[0].ndim == 2


def _dask_source(parts: Sequence[Any]) -> Source:
    from gpupca.sources.dask import DaskSource

    names = common_names([names_of(part) if is_dask_frame(part) else None for part in parts], "Shard")
    arrays = [dask_numbers(unlabelled(part)) for part in parts]
    source = DaskSource(np.concatenate(arrays) if len(arrays) > 1 else arrays[0], open_source)
    source.feature_names = names
    return source


def _shards(parts: Sequence[Any], features: Sequence[str] | None) -> Source:
    sources: list[Source] = []
    for part in parts:
        sources.append(open_source(part, features))
        features = features or sources[-1].feature_names
    names = common_names([source.feature_names for source in sources], "Shard")
    shards = Shards(sources)
    shards.feature_names = names
    return shards


def common_names(each: Sequence[Sequence[str] | None], part: str) -> tuple[str, ...] | None:
    """The column names of those shards or members that have any."""
    first = next((tuple(names) for names in each if names), None)
    for index, names in enumerate(each):
        if names and tuple(names) != first:
            raise ValueError(
                f"{part} {index} has other column names, or another order, than those before it. Reorder it."
            )
    return first


def check_names(names: Sequence[str] | None, fitted: Sequence[str] | None) -> None:
    """They are equally many."""
    if names is not None and fitted is not None and tuple(names) != tuple(fitted):
        at = next(index for index, name in enumerate(names) if name != fitted[index])
        raise ValueError(
            f"Column {at} is {names[at]!r}, but in the fit it was {fitted[at]!r}. Put the columns in the fit's order."
        )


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
