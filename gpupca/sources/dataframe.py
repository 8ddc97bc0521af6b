"""pandas, polars and cuDF data frames, and Arrow tables, read where their columns lie."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import F64, DType, HostArray, check_real, is_integer, is_long
from gpupca.sources import tensors
from gpupca.sources.base import Source
from gpupca.sources.dense import ArraySource, check_matrix, contiguous_chunk_shape
from gpupca.sources.integers import EXACT, check_digits, has_long, sample_rows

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
    read: Callable[[slice], HostArray]  # some rows, with NaN for each missing value
    exact: Callable[[], HostArray] | None = None  # its values, if they may be integers that float64 would round


class FrameSource(Source):
    """Columns that are stored apart, and put side by side one block at a time."""

    def __init__(self, columns: Sequence[Column], rows: int) -> None:
        self.columns = columns
        self.shape = (rows, len(columns))
        self.dtype = np.result_type(*{column.dtype for column in columns})
        # Each column of each block costs a call, as a seek would.
        self.chunk_shape = contiguous_chunk_shape(self.shape, by_rows=False, itemsize=self.dtype.itemsize, seeks=True)

    def read(self, rows: slice, columns: slice) -> HostArray:
        return np.array([column.read(rows) for column in self.columns[columns]], self.dtype).T

    def __getitem__(self, rows: slice) -> HostArray:
        return self.read(slice(*rows.indices(self.shape[0])[:2]), slice(None))


def library_of(data: Any) -> str | None:
    """Which library's data frame it is, if it is one."""
    for library, kind in _FRAMES:
        if isinstance(data, getattr(sys.modules.get(library), kind, ())):
            return library
    return None


def open_frame(frame: Any, fitted_std: HostArray | None = None) -> Source:
    """`fitted_std` is each column's standard deviation in the fit that these rows are new to."""
    if library_of(frame) == "pyarrow":
        import pandas

        frame = frame.to_pandas(types_mapper=pandas.ArrowDtype)  # These types share the table's memory.
    elif tensors.is_instance(frame, "polars", "LazyFrame"):
        raise TypeError("A polars LazyFrame has no rows yet. Pass frame.collect(), or frame.collect_batches().")
    library = library_of(frame)
    source = {"pandas": _from_pandas, "cudf": _from_cudf, "polars": _from_polars}[str(library)](frame)
    labels = frame.columns.tolist() if library == "pandas" else list(frame.columns)
    source.feature_names = _names(labels)
    if isinstance(source, FrameSource) and source.dtype == F64:
        for at, column in enumerate(source.columns):
            if column.exact:
                std = fitted_std[at] if fitted_std is not None and at < len(fitted_std) else 0.0
                check_digits(column.exact()[:, None], repr(labels[at]), std)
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
    values = series.array
    has_missing = series.hasnans
    arrays = sys.modules["pandas"].arrays
    if not has_missing and isinstance(values, (arrays.FloatingArray, arrays.IntegerArray, arrays.BooleanArray)):
        return _plain(values.to_numpy(stored))  # a view
    dtype = F64 if has_missing and is_integer(stored) else stored
    fill = {"na_value": np.nan} if has_missing else {}
    exact = (lambda: values.dropna().to_numpy(stored)) if is_long(stored) else None
    return Column(dtype, lambda rows: values[rows].to_numpy(dtype, **fill), exact)


def _from_cudf(frame: Any) -> Source:
    try:
        values = frame.to_cupy()
    except ValueError:  # It has nulls.
        values = frame.to_cupy(dtype=F64, na_value=np.nan)
    rows = sample_rows(len(values))
    if has_long(tensors.to_host(values[rows])):
        open_frame(frame.iloc[rows].to_pandas(nullable=True))  # It refuses integers that have been rounded.
    return ArraySource(values, tensors.device_id(values))


def _from_polars(frame: Any) -> Source:
    rows, width = check_matrix(frame.shape)
    if rows * width <= FEW_VALUES and all(kind.is_float() for kind in set(frame.dtypes)):
        return ArraySource(frame.to_numpy())
    return FrameSource([_polars_column(series) for series in frame], rows)


def _polars_column(series: Any) -> Column:
    polars = sys.modules["polars"]
    kind = series.dtype
    if not (kind.is_numeric() or kind == polars.Boolean):
        return _parsed(series.name, kind, np.fromiter(series.to_list(), object, len(series)))
    has_missing = series.has_nulls()
    if kind.is_decimal() or "128" in str(kind) or (has_missing and not kind.is_float()):
        is_large = kind != polars.Boolean and max(series.max() or 0, -(series.min() or 0)) > EXACT
        exact = (lambda: np.array(series.to_list(), object)) if is_large else None
        return Column(F64, lambda rows: _slice(series, rows).cast(polars.Float64).to_numpy(), exact)
    if series.n_chunks() == 1 and not has_missing and kind != polars.Boolean:
        return _plain(series.to_numpy())
    dtype = series.head(0).to_numpy().dtype
    return Column(dtype, lambda rows: _slice(series, rows).to_numpy(), series.to_numpy if is_long(dtype) else None)


def _slice(series: Any, rows: slice) -> Any:
    return series.slice(rows.start, rows.stop - rows.start)


def _plain(values: HostArray) -> Column:
    return Column(values.dtype, values.__getitem__, values.view if is_long(values.dtype) else None)


def _parsed(name: Any, kind: Any, objects: HostArray) -> Column:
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


def first_non_number(objects: HostArray) -> tuple[int, ...]:
    """Its place in an array that could not be converted to floats."""
    for place, value in np.ndenumerate(objects):
        try:
            float(np.nan if value is None else value)
        except (TypeError, ValueError):
            return place
    return (0,) * objects.ndim
