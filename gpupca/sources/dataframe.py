"""pandas, polars and cuDF data frames, and Arrow tables, read where their columns lie.

A library that has not been imported cannot have made the input, so none is imported to find out.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import F64, Array, DType, check_real, is_integer, is_long
from gpupca.sources import tensors
from gpupca.sources.base import Source
from gpupca.sources.dense import DISK_RUN, ArraySource, check_matrix, contiguous_grain
from gpupca.sources.integers import check_digits, has_long

FEW_VALUES = 2**15  # A frame this small is copied whole, which costs less than a look at each column.
_FRAMES = (
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("polars", "LazyFrame"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
    ("cudf", "DataFrame"),
)


class Column(NamedTuple):
    dtype: DType
    read: Callable[[slice], Array]  # some rows, with NaN for each gap
    exact: Callable[[], Array] | None = None  # its values, if they may be integers that float64 would round


class FrameSource(Source):
    """Columns that are stored apart, and put side by side one block at a time."""

    def __init__(self, columns: Sequence[Column], rows: int) -> None:
        self.columns, self.shape = columns, (rows, len(columns))
        self.dtype = np.result_type(*{column.dtype for column in columns})
        # Each column of each block costs a call, as a seek would.
        self.chunk_shape = contiguous_grain(self.shape, False, DISK_RUN // self.dtype.itemsize)

    def read(self, rows: slice, columns: slice) -> Array:
        return np.array([column.read(rows) for column in self.columns[columns]], self.dtype).T

    def __getitem__(self, rows: slice) -> Array:
        return self.read(slice(*rows.indices(self.shape[0])[:2]), slice(None))


def library_of(data: Any) -> str | None:
    """Which library's data frame it is, if it is one."""
    for library, kind in _FRAMES:
        if isinstance(data, getattr(sys.modules.get(library), kind, ())):
            return library
    return None


def open_frame(frame: Any, spread: Array | None = None) -> Source:
    """`spread` is each column's deviation in the fit that these rows are new to."""
    if library_of(frame) == "pyarrow":
        import pandas

        frame = frame.to_pandas(types_mapper=pandas.ArrowDtype)  # These types share the table's memory.
    if library_of(frame) == "pandas":
        source, labels = _from_pandas(frame), frame.columns.tolist()
    elif library_of(frame) == "cudf":
        source, labels = _from_cudf(frame), list(frame.columns)
    elif isinstance(frame, sys.modules["polars"].LazyFrame):
        raise TypeError("A polars LazyFrame has no rows yet. Pass frame.collect(), or frame.collect_batches().")
    else:
        source, labels = _from_polars(frame), frame.columns
    source.feature_names = _names(labels)
    if isinstance(source, FrameSource) and source.dtype == F64:
        for at, column in enumerate(source.columns):
            if column.exact:
                known = spread[at] if spread is not None and at < len(spread) else 0.0
                check_digits(column.exact()[:, None], repr(labels[at]), known)
    return source


def names_of(frame: Any) -> tuple[str, ...] | None:
    """Of a frame, Dask's included."""
    return _names(list(frame.column_names if library_of(frame) == "pyarrow" else frame.columns))


def _names(labels: list[Any]) -> tuple[str, ...] | None:
    """scikit-learn's rule: labels are names only if they are all text."""
    is_text = [isinstance(label, str) for label in labels]
    if any(is_text) and not all(is_text):
        kinds = sorted({type(label).__qualname__ for label in labels})
        raise TypeError(
            f"Feature names are only supported if all input features have string names, but the columns' labels "
            f"are {kinds}. Convert them with X.columns = X.columns.astype(str)."
        )
    return tuple(map(str, labels)) if all(is_text) else None


def _from_pandas(frame: Any) -> Source:
    rows, width = check_matrix(frame.shape)
    head = frame if rows * width <= FEW_VALUES else frame.iloc[:1]
    values = head.to_numpy()
    if values.dtype.kind in "biuf":
        if head is frame and not has_long(values):
            return ArraySource(values)
        if np.may_share_memory(values, head.to_numpy()):  # Two views do only if one array holds every column.
            return ArraySource(frame.to_numpy())
    return FrameSource([_pandas_column(series) for _, series in frame.items()], rows)


def _pandas_column(series: Any) -> Column:
    kind = series.dtype
    if kind.kind not in "biufc":
        return _parsed(series.name, kind, series.to_numpy(object, na_value=np.nan))
    if isinstance(kind, np.dtype):
        check_real(kind, f"Column {series.name!r}")
        return _plain(series.to_numpy())
    stored = np.dtype(getattr(kind, "numpy_dtype", getattr(kind, "subtype", F64)))  # nullable, or sparse
    values, gaps = series.array, series.hasnans
    arrays = sys.modules["pandas"].arrays
    if not gaps and isinstance(values, (arrays.FloatingArray, arrays.IntegerArray, arrays.BooleanArray)):
        return _plain(values.to_numpy(stored))  # a view
    dtype, fill = F64 if gaps and is_integer(stored) else stored, {"na_value": np.nan} if gaps else {}
    exact = (lambda: values.dropna().to_numpy(stored)) if is_long(stored) else None
    return Column(dtype, lambda rows: values[rows].to_numpy(dtype, **fill), exact)


def _from_cudf(frame: Any) -> Source:
    try:
        values = frame.to_cupy()
    except ValueError:  # It has nulls.
        values = frame.to_cupy(dtype=F64, na_value=np.nan)
    rows = slice(None, None, len(values) // 1024 | 1)
    if has_long(tensors.to_host(values[rows])):
        open_frame(frame.iloc[rows].to_pandas(nullable=True))  # It refuses integers that have been rounded.
    return ArraySource(values, tensors.device_id(values))


def _from_polars(frame: Any) -> Source:
    rows, width = check_matrix(frame.shape)
    if rows * width <= FEW_VALUES and all(kind.is_float() for kind in set(frame.dtypes)):
        return ArraySource(frame.to_numpy())
    return FrameSource([_polars_column(series) for series in frame], rows)


def _polars_column(series: Any) -> Column:
    polars, kind = sys.modules["polars"], series.dtype
    if not (kind.is_numeric() or kind == polars.Boolean):
        return _parsed(series.name, kind, np.fromiter(series.to_list(), object, len(series)))
    gaps = series.has_nulls()
    if kind.is_decimal() or "128" in str(kind) or (gaps and not kind.is_float()):
        long = kind != polars.Boolean and max(series.max() or 0, -(series.min() or 0)) > 2**53
        exact = (lambda: np.array(series.to_list(), object)) if long else None
        return Column(F64, lambda rows: _slice(series, rows).cast(polars.Float64).to_numpy(), exact)
    if series.n_chunks() == 1 and not gaps and kind != polars.Boolean:
        return _plain(series.to_numpy())
    dtype = series.head(0).to_numpy().dtype
    return Column(dtype, lambda rows: _slice(series, rows).to_numpy(), series.to_numpy if is_long(dtype) else None)


def _slice(series: Any, rows: slice) -> Any:
    return series.slice(rows.start, rows.stop - rows.start)


def _plain(values: Array) -> Column:
    return Column(values.dtype, values.__getitem__, values.view if is_long(values.dtype) else None)


def _parsed(name: Any, kind: Any, objects: Array) -> Column:
    """Numbers that are stored as objects, text or categories."""
    try:
        numbers = objects.astype(F64)
    except (TypeError, ValueError) as error:
        row, _ = first_non_number(objects[:, None])
        raise ValueError(
            f"Column {name!r} holds {kind}, not numbers: row {row} is {objects[row]!r:.60}. Drop the column, "
            "make it the index, or encode it as numbers."
        ) from error
    return Column(F64, numbers.__getitem__, objects.view if has_long(numbers) else None)


def first_non_number(objects: Array) -> tuple[int, ...]:
    """Its place in an array that could not be converted to floats."""
    for place, value in np.ndenumerate(objects):
        try:
            float(np.nan if value is None else value)
        except (TypeError, ValueError):
            return place
    return (0,) * objects.ndim
