"""From any container of numbers to an array that can be sliced, with NaN for each missing value."""

import sys
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from gpupca._types import F64, Array, DType, HostArray, is_integer, is_long, is_sparse
from gpupca.sources import tensors
from gpupca.sources.dataframe import first_non_number, library_of, open_frame
from gpupca.sources.dense import ArraySource
from gpupca.sources.integers import check_digits, has_long, sample_rows

if TYPE_CHECKING:
    from gpupca.io import Scan

_ONE_AT_A_TIME = threading.Lock()  # netCDF4 and PyTables crash if two threads read at once.


class Unmasked:
    """A masked array or another library's dataset. The part that is asked for is read, with NaN where it is masked."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored
        self.shape = tuple(map(int, stored.shape))
        self.dtype = np.dtype(stored.dtype)
        self.chunks = _chunk_shape(stored)
        if self.dtype != F64 and self.shape:
            empty = self._read((slice(0, 0),) * len(self.shape))  # netCDF4 unpacks to another dtype than it declares.
            masks = np.ma.isMaskedArray(empty) or getattr(stored, "mask", None) is True
            self.dtype = F64 if masks and is_integer(empty.dtype) else empty.dtype
            if masks and is_long(empty.dtype) and len(self.shape) > 1:
                check_digits(self._read((..., sample_rows(self.shape[-2]), slice(None))))

    def __getitem__(self, index: Any) -> Array:
        block = self._read(index)
        if is_integer(self.dtype) and np.ma.is_masked(block):
            raise ValueError(f"Part of the input is masked, and {self.dtype} has no NaN. Convert it to floats.")
        return _filled(block, self.dtype)

    def _read(self, index: Any) -> Array:
        library = type(self.stored).__module__.partition(".")[0]
        with _ONE_AT_A_TIME if library in ("netCDF4", "tables") else nullcontext():
            return np.asanyarray(self.stored[index])


def _filled(block: Array, dtype: DType) -> Array:
    block = block.astype(dtype, copy=False)
    return block.filled(np.nan) if np.ma.is_masked(block) else np.asarray(block)


def _chunk_shape(stored: Any) -> tuple[int, ...] | None:
    """netCDF4, PyTables, and h5py with Zarr each have their own name for it."""
    if hasattr(type(stored), "chunking"):
        shape = stored.chunking()
    else:
        shape = getattr(stored, "chunkshape", None) or getattr(stored, "chunks", None)
    regular = isinstance(shape, (list, tuple)) and all(map(np.isscalar, shape))
    return tuple(map(int, shape)) if regular else None


def is_dask(data: object) -> bool:
    return tensors.is_instance(data, "dask.array", "Array")


def is_dask_frame(data: object) -> bool:
    return tensors.is_instance(data, "dask.dataframe", "DataFrame")


def is_scan(data: object) -> TypeGuard["Scan"]:
    return tensors.is_instance(data, "gpupca.io", "Scan")


def is_iterator(data: object) -> bool:
    """A PyTables node is one too, but of single rows."""
    return isinstance(data, Iterator) and not _is_sliceable(data)


def _is_sliceable(data: object) -> bool:
    return all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__"))


def unlabelled(data: Any) -> Any:
    """The array inside an xarray, unless it is still in its file, from which it is better read in parts."""
    labelled = tensors.is_instance(data, "xarray", "DataArray")
    return data.data if labelled and (data.chunks or data.variable._in_memory) else data


def as_array(data: Any) -> Array:
    """NumPy's, CuPy's, a sparse one, an `Unmasked` or a `FrameSource`."""
    data = unlabelled(data)
    if (array := tensors.unwrap(data)) is not None:
        return array
    if is_sparse(data) or isinstance(data, np.memmap):
        return data
    if library_of(data):
        source = open_frame(data)
        return source.array if isinstance(source, ArraySource) else source
    if is_dask(data):
        return Unmasked(dask_numbers(data))
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        return _numbers(data.filled(np.nan)) if data.dtype == object else Unmasked(data)
    if isinstance(data, (np.ndarray, np.generic)) or not _is_sliceable(data):
        return _host_array(data)
    is_series = len(data.shape) == 1 and hasattr(data, "to_numpy")  # Its dtype may not be NumPy's.
    return np.asarray(data) if is_series else Unmasked(data)


def dask_numbers(data: Any) -> Any:
    """A Dask array of plain numbers, from a Dask frame or an array of masked or nullable ones."""
    if is_dask_frame(data):
        import dask.array as da
        from dask.delayed import delayed

        dtype = open_frame(data._meta).dtype
        if is_integer(dtype) and not all(isinstance(kind, np.dtype) for kind in data.dtypes):
            dtype = F64  # Any partition may have a null.
        parts = (delayed(_of_chunk)(part, dtype) for part in data.to_delayed())
        return da.concatenate([da.from_delayed(part, (np.nan, len(data.columns)), dtype) for part in parts])
    if data.dtype != object and not np.ma.isMaskedArray(data._meta):
        return data
    dtype = F64 if data.dtype.kind in "Obiu" else data.dtype
    return data.map_blocks(_of_chunk, dtype, meta=np.empty((0,) * data.ndim, dtype))


def _of_chunk(chunk: Any, dtype: DType) -> Array:
    array = as_array(chunk)[:]
    if is_long(array.dtype) and dtype == F64:
        check_digits(tensors.to_host(array))
    return array.astype(dtype, copy=False)


def host_floats(values: Any) -> HostArray:
    """Weights or divisors, from any library and device."""
    return _filled(np.asanyarray(tensors.to_host(values), F64), F64)


def _host_array(data: Any) -> HostArray:
    listed = isinstance(data, (list, tuple))
    data = _plain(data) if listed else data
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
    if listed and array.ndim > 1 and has_long(array):
        check_digits(np.array(data, object))
    return _numbers(array) if array.dtype == object and array.ndim > 1 else array


def _plain(data: Any) -> Any:
    """Nested lists without masks or arrays on a GPU, which NumPy would ignore or refuse."""
    if np.ma.isMaskedArray(data):
        return data.filled(np.nan) if data.dtype.kind == "f" else data.tolist()  # None for a masked value
    if not isinstance(data, (list, tuple)):
        return tensors.to_host(data)
    kinds = set(map(type, data))
    if kinds <= {np.ndarray, float, int} or (kinds <= {list, tuple} and data[0] and np.isscalar(data[0][0])):
        return data
    return [_plain(part) for part in data]


def _numbers(objects: HostArray) -> HostArray:
    if pandas := sys.modules.get("pandas"):
        objects = np.where(pandas.isna(objects), np.nan, objects)
    try:
        numbers = objects.astype(F64)
    except (TypeError, ValueError) as error:
        *_, row, column = first_non_number(objects)
        raise type(error)(f"The value at row {row}, column {column} is not a number: {error}") from error
    if has_long(numbers):
        check_digits(objects)
    return numbers
