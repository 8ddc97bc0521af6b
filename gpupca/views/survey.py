"""The passes that weights, gaps and sparse storage need before any product is taken."""

from dataclasses import replace
from operator import add

import numpy as np

from gpupca.backends.base import Array, Backend
from gpupca.sources.base import PerRow
from gpupca.sources.dtypes import F32, F64, is_narrow, is_whole
from gpupca.sources.sparse import is_sparse, summed, transposed, with_values
from gpupca.views.frame import ALL, Frame, Preparer, storable
from gpupca.views.reader import Reader, Tiles, add_each

# A mean whose square is within this many variances can be left in the data and taken out of the products.
MILD_MEAN = 25


def survey(reader: Reader, weights: Array | None, missing: str) -> tuple[Frame, Array | None]:
    """The frame for these weights and this treatment of gaps, and the weights once rows are dropped."""
    stored = reader.source.dtype
    gaps = missing != "raise" and not is_whole(stored)
    if gaps and missing == "drop":
        complete = _complete_rows(reader)
        if gaps := not complete.all():
            weights = complete if weights is None else weights * complete
    if weights is None and not gaps:
        return Frame(stored), None
    mean = _present_mean(reader, weights, gaps)
    per_row = None if weights is None else PerRow(weights)
    fill = mean.astype(F32) if missing == "drop" and is_narrow(stored) else mean  # Dropped rows have no weight.
    return Frame(stored, storable(np, mean, stored), fill=fill if gaps else None, weights=per_row), weights


def _values(block: Array) -> Array:
    return block.data if is_sparse(block) else block


def _like(block: Array, values: Array) -> Array:
    return with_values(block, values) if is_sparse(block) else values


def _column_sums(backend: Backend, block: Array, weights: Array | None) -> Array:
    weights = backend.xp.ones(block.shape[0]) if weights is None else weights
    return backend.matmul(transposed(block), weights[:, None])[:, 0]


def _complete_rows(reader: Reader) -> Array:
    def find_gaps(backend: Backend, tiles: Tiles) -> list[tuple[slice, Array]]:
        """Only for the rows at hand, which on a cluster are few of all."""
        found: list[tuple[slice, Array]] = []
        for rows, _, raw in tiles:
            absent = backend.xp.isnan(_values(raw))
            if is_sparse(raw):
                absent = backend.matmul(with_values(raw, absent.astype(F64)), backend.xp.ones((raw.shape[1], 1))) > 0
            gaps = absent.any(axis=1)
            found.append((rows, gaps | found.pop()[1] if found and rows == ALL else gaps))
        return found

    complete = np.ones(reader.source.shape[0], bool)
    for rows, gaps in reader.fold(find_gaps, add):
        complete[rows] &= ~reader.backend.to_host(gaps)
    return complete


def _present_mean(reader: Reader, weights: Array | None, gaps: bool) -> Array:
    """Each column's weighted mean over the values that it has: 0 if it has none.

    A mean that fills gaps must be right to the last digit, or a constant column would vary.
    """
    d, per_row = reader.source.shape[1], None if weights is None else PerRow(weights)
    refines = gaps and not is_narrow(reader.source.dtype)

    def total(backend: Backend, tiles: Tiles) -> tuple[Array, Array]:
        means, counts = backend.xp.zeros((2, d))
        every = per_row and per_row.on(backend)
        for rows, columns, raw in tiles:
            weight = backend.xp.ones(raw.shape[0]) if every is None else every[rows].astype(F64)
            part = _block_mean(backend, raw, weight, gaps, refines)
            means[columns], counts[columns] = _merge_means((means[columns], counts[columns]), part)
        return means, counts

    means = reader.backend.to_host(reader.fold(total, _merge_means)[0])
    if not np.isfinite(means).all():
        reader.refuse_bad_values(allow_nan=gaps)
    return means


def _block_mean(backend: Backend, raw: Array, weights: Array, gaps: bool, refines: bool) -> tuple[Array, Array]:
    """Means and total weights, by the corrected two-pass method if it `refines`."""
    xp, whole = backend.xp, weights.sum()
    raw = summed(raw.tocsr()) if refines and is_sparse(raw) else raw

    def sums(values: Array) -> Array:
        return _column_sums(backend, _like(raw, values.astype(F64, copy=False)), weights)

    def rest_of(part: Array) -> Array:
        return (whole - part) * (whole - part > 1e-13 * whole)  # Any less is the sums' own rounding.

    values, counts = _values(raw), whole * xp.ones(raw.shape[1])
    if gaps:
        absent = xp.isnan(values)
        counts = rest_of(sums(absent))
        values = xp.where(absent, 0, values).astype(F64, copy=False)
    divisors = counts + (counts == 0)
    means = sums(values) / divisors
    if refines:
        values -= means[raw.indices] if is_sparse(raw) else means
        values *= ~absent
        misses = sums(values)
        if is_sparse(raw):
            misses -= means * rest_of(sums(xp.ones(len(values))))  # the zeros that are not stored
        means += misses / divisors
    return means, counts


def _merge_means(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Chan's update, which leaves equal means exactly as they are."""
    counts = first[1] + second[1]
    return first[0] + (second[0] - first[0]) * (second[1] / (counts + (counts == 0))), counts


def sparse_sums(reader: Reader, frame: Frame, count: float) -> tuple[Array, Array, Array]:
    """Shift, sums and squares of a sparse matrix. Only a nearly full column can have a mean that needs a shift."""
    sums, squares = _sparse_sums(reader, replace(frame, shift=None))
    heavy = sums * (sums / count) * (1 + 1 / MILD_MEAN) > squares
    shift = storable(np, np.where(heavy, sums / count, 0), frame.stored)
    if heavy.any():
        sums, squares = _sparse_sums(reader, replace(frame, shift=shift))
    return shift, sums, squares


def _sparse_sums(reader: Reader, frame: Frame) -> tuple[Array, ...]:
    d = reader.source.shape[1]

    def total(backend: Backend, tiles: Tiles) -> tuple[Array, ...]:
        preparer = Preparer(frame, backend, F64)
        sums, squares = backend.xp.zeros((2, d))
        for rows, columns, raw in tiles:
            block = summed(preparer.plain(raw, columns))
            weights = preparer.weights(rows)
            sums[columns] += _column_sums(backend, block, weights)
            squares[columns] += _column_sums(backend, with_values(block, block.data**2), weights)
        return sums, squares

    return tuple(map(reader.backend.to_host, reader.fold(total, add_each)))
