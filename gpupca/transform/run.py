"""Apply a model to new rows, from any input to any output."""

import math
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpupca._types import Array, check_real
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.errors import BadValue
from gpupca.files import PathLike
from gpupca.inputs.arrays import dask_numbers, is_dask, is_iterator, unlabelled
from gpupca.inputs.opening import check_names, chunks, open_matrix, scanned
from gpupca.inputs.overlap import Guard
from gpupca.model import Model
from gpupca.options import AMPLE, Options
from gpupca.progress import progress_bar
from gpupca.sources import tensors
from gpupca.sources.base import ROWS, Blocking, Source, Stream, Window
from gpupca.sources.dense import check_matrix
from gpupca.sources.npy import npy_sink
from gpupca.sources.spill import Spool
from gpupca.transform import gradients
from gpupca.transform.functions import BlockFunction, Reconstruction, Scores
from gpupca.transform.job import TransformJob, arithmetic_for, on_each_device, output_dtype

if TYPE_CHECKING:
    from gpupca.io.table import Labels

_FEW_VALUES = 2**15


def transform(model: Model, data: Any, options: Options, out: Any = None) -> Any:
    return apply(Scores, model, data, options, out)


def inverse_transform(model: Model, data: Any, options: Options, out: Any = None) -> Any:
    return apply(Reconstruction, model, data, options, out)


def apply(
    kind: type[BlockFunction], model: Model, data: Any, options: Options, out: Any = None, opened: Source | None = None
) -> Any:
    """The function's results as the kind of array that came in; or `out`, an array or a path, once it holds them.

    `opened` is a source of the data's rows, if one is at hand.
    """
    if out is None and (few := _transform_small(kind, model, data, options)) is not None:
        return few
    with devices.Job(data):
        results = _apply(kind, model, scanned(unlabelled(data), options.budget), options, out, opened)
    return gradients.attach(results, data, partial(gradients.of_function, kind, model))


def _apply(
    kind: type[BlockFunction], model: Model, data: Any, options: Options, out: Any, opened: Source | None
) -> Any:
    if out is None and is_dask(data):
        return _lazily(kind, model, dask_numbers(data), options)
    matrix = opened or _open(kind, model, data)
    width = kind.widths(model)[1]
    if out is not None:
        matrix = _guarded(data, matrix, out)
        if isinstance(out, (str, os.PathLike)) and Path(out).suffix.lower() != ".npy":
            from gpupca.io import Scan

            write_table(kind, model, matrix, options, out, data.label_chunks() if isinstance(data, Scan) else ())
        else:
            _store(kind, model, matrix, options, out)
        return out
    if isinstance(matrix, Stream):
        return _joined(iter_transform(kind, model, matrix, options), np.empty((0, width), model.dtype))
    shape = matrix.shape[0], width
    dtype = output_dtype(model, matrix.dtype)
    job = TransformJob(kind, model, matrix, options)
    if (out := tensors.empty_tensor(data, shape, dtype)) is not None:
        job.run_with_bar(tensors.writable(out))
        return out
    data_backend = devices.backend_of(matrix.device_id)
    holder = data_backend if job.backend is data_backend else CPU
    with holder.active():
        results = holder.xp.empty(shape, dtype)
    job.run_with_bar(results)
    with data_backend.active():
        results = data_backend.asarray(results)
    return results if tensors.unwrap(data) is None else tensors.rewrap(results, data)


def iter_transform(
    kind: type[BlockFunction], model: Model, data: Any, options: Options, dtype: Any = None
) -> Iterator[Array]:
    """The results as consecutive host pieces of modest size, for a writer that cannot seek."""
    matrix = _open(kind, model, scanned(data, options.budget))
    width = kind.widths(model)[1]
    done = 0
    if (array := getattr(matrix, "array", None)) is not None and is_dask(array):
        from gpupca.transform import dask as lazy

        yield from lazy.iter_transform(_lazily(kind, model, array, options), options)
        return
    most = max(int(min(AMPLE / 2, options.memory or AMPLE) / 4 / (8 * width)), 1)
    with progress_bar(options, "transform", None) as progress:
        for chunk in chunks(matrix, model.feature_names if kind.takes_features else None, (options.memory or 0) / 4):
            _check_columns(kind, model, chunk)
            if progress:
                progress.expect(matrix, chunk)
            for span in Blocking(ROWS, most).spans(chunk.shape[0]):
                window = Window(chunk, span)
                piece = np.empty((window.shape[0], width), dtype or output_dtype(model, chunk.dtype))
                try:
                    TransformJob(kind, model, window, options).run(piece, progress)
                except BadValue as bad:
                    raise BadValue(bad.value, done + bad.row, bad.column) from None
                done += len(piece)
                yield piece


def write_table(
    kind: type[BlockFunction], model: Model, data: Any, options: Options, path: PathLike, labels: Iterable["Labels"]
) -> int:
    """Write the results, with named columns and the rows' labels, in the path's format. Returns how many rows."""
    from gpupca.io import write
    from gpupca.model.export import feature_names, score_names

    names = score_names(model) if kind is Scores else feature_names(model)
    return write(path, names, iter_transform(kind, model, data, options), labels)


def _lazily(kind: type[BlockFunction], model: Model, array: Any, options: Options) -> Any:
    from gpupca.transform import dask as lazy

    if array.ndim == 2 and math.isnan(array.shape[1]):
        array = array.copy().compute_chunk_sizes()
    check_real(array.dtype)
    _check_width(kind, model, check_matrix((0, *array.shape[1:]) if array.ndim == 2 else array.shape)[1])
    dtype = output_dtype(model, array.dtype)
    return lazy.mapped(partial(apply, kind, model), array, options, kind.widths(model)[1], dtype)


def _transform_small(kind: type[BlockFunction], model: Model, data: Any, options: Options) -> Array | None:
    """A few rows of a NumPy array, without the cost of a plan. None leaves them to the general way."""
    if type(data) is not np.ndarray or data.ndim != 2 or data.dtype.kind not in "fiub":
        return None
    takes, gives = kind.widths(model)
    is_small = data.shape[1] == takes and len(data) * max(takes, gives) <= _FEW_VALUES
    if not is_small or devices.choose(options.device, None, False) is not CPU:
        return None
    with np.errstate(all="ignore"):
        results = on_each_device(kind, model, arithmetic_for(kind, model, data.dtype, False))(CPU)(data)
        results = results.astype(output_dtype(model, data.dtype), copy=False)
        return results if math.isfinite(results.sum()) else None


def _open(kind: type[BlockFunction], model: Model, data: Any) -> Source | Stream:
    matrix = open_matrix(data, model.feature_names, model.feature_std) if kind.takes_features else open_matrix(data)
    if isinstance(matrix, Source):
        _check_columns(kind, model, matrix)
    return matrix


def _check_width(kind: type[BlockFunction], model: Model, has: int) -> None:
    if has != (takes := kind.widths(model)[0]):
        hint = "the columns of the fit, with samples in rows" if kind.takes_features else "scores from this model"
        raise ValueError(f"X has {has} features, but PCA is expecting {takes} features as input. Give it {hint}.")


def _check_columns(kind: type[BlockFunction], model: Model, source: Source) -> None:
    _check_width(kind, model, source.shape[1])
    if kind.takes_features:
        check_names(source.feature_names, model.feature_names)


def _joined(pieces: Iterator[Array], whole: Array) -> Array:
    """It grows in place, where concatenating would hold every row twice."""
    for piece in pieces:
        whole = whole.astype(np.promote_types(whole.dtype, piece.dtype), copy=False)
        whole.resize((len(whole) + len(piece), whole.shape[1]), refcheck=False)
        whole[len(whole) - len(piece) :] = piece
    return whole


def _guarded(data: Any, matrix: Source | Stream, out: Any) -> Source | Stream:
    """The matrix, if `out` is no part of it. An iterator's chunks are checked as they come."""
    guard = Guard(out)
    if is_iterator(data):
        return Stream(map(guard.check, data))
    guard.check([data, matrix])
    return matrix


def _store(kind: type[BlockFunction], model: Model, matrix: Source | Stream, options: Options, out: Any) -> None:
    width = kind.widths(model)[1]
    if isinstance(out, (str, os.PathLike)):
        dtype = model.dtype if isinstance(matrix, Stream) else output_dtype(model, matrix.dtype)
        with npy_sink(out, width, dtype) as sink:
            _fill(kind, model, matrix, options, sink)
    else:
        target = _checked_target(out, None if isinstance(matrix, Stream) else matrix.shape[0], width)
        _checked_target(target, _fill(kind, model, matrix, options, target), width)


def _fill(kind: type[BlockFunction], model: Model, matrix: Source | Stream, options: Options, sink: Any) -> int:
    """Returns the number of rows."""
    if isinstance(matrix, Source):
        TransformJob(kind, model, matrix, options).run_with_bar(sink)
        return matrix.shape[0]
    done = 0
    pieces = iter_transform(kind, model, matrix, options, sink.dtype)
    if type(matrix) is Stream and hasattr(sink, "strides") and not isinstance(sink, np.memmap):
        pieces = _once_all_are_made(pieces)  # A chunk that is still to come may lie in the same memory.
    for piece in pieces:
        if done + len(piece) > getattr(sink, "shape", [math.inf])[0]:
            raise ValueError(f"out has {sink.shape[0]} rows, but the stream has more. Give one row for each.")
        tensors.sink(sink, CPU)[slice(done, done + len(piece))] = piece
        done += len(piece)
    return done


def _once_all_are_made(pieces: Iterator[Array]) -> Iterator[Array]:
    for kept in list(map(Spool().keep, pieces)):
        yield kept.block(ROWS, slice(0, kept.shape[0]))


def _checked_target(out: Any, rows: int | None, width: int) -> Any:
    target = tensors.writable(out)
    shape = tuple(getattr(target, "shape", ()))
    if len(shape) != 2 or shape[1] != width or rows not in (None, shape[0]) or np.dtype(target.dtype).kind != "f":
        wanted = f"({'rows' if rows is None else rows}, {width})"
        given = getattr(target, "dtype", type(out).__name__)
        raise ValueError(f"out must be a path or a float array of shape {wanted}, not {given} of shape {shape}.")
    return target
