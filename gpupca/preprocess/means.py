"""The passes that weights, missing values and sparse storage need before any product is taken."""

from dataclasses import replace
from operator import add

import numpy as np

from gpupca._types import F32, F64, Array, HostArray, Missing, fits_float32, is_integer, is_sparse
from gpupca.backends.protocol import Backend
from gpupca.backends.sparse import summed, transposed, with_values
from gpupca.preprocess.steps import SMALL_MEAN, BlockPreprocessor, BlockSteps, representable_shift
from gpupca.preprocess.validation import refuse_bad_values
from gpupca.sources.base import ALL, BlockReader, RowValues, Tiles, add_each

_WEIGHT_ROUNDING = 1e-13  # of a block's total weight


def fit_steps(reader: BlockReader, weights: HostArray | None, missing: Missing) -> tuple[BlockSteps, HostArray | None]:
    """The steps for these weights and this treatment of missing values, and the weights once rows are dropped."""
    dtype = reader.source.dtype
    has_missing = missing != "raise" and not is_integer(dtype)
    if has_missing and missing == "drop":
        complete = _complete_rows(reader)
        has_missing = not complete.all()
        if has_missing:
            weights = complete if weights is None else weights * complete
    if weights is None and not has_missing:
        return BlockSteps(dtype), None
    row_weights = None if weights is None else RowValues(weights)
    mean = _observed_mean(reader, row_weights, has_missing)
    fill = mean.astype(F32) if missing == "drop" and fits_float32(dtype) else mean  # Dropped rows have no weight.
    shift = representable_shift(mean, dtype)
    return BlockSteps(dtype, shift, fill=fill if has_missing else None, weights=row_weights), weights


def _stored_values(block: Array) -> Array:
    return block.data if is_sparse(block) else block


def _column_sums(backend: Backend, block: Array, weights: Array | None) -> Array:
    weights = backend.xp.ones(block.shape[0]) if weights is None else weights
    return backend.matmul(transposed(block), weights[:, None])[:, 0]


def _complete_rows(reader: BlockReader) -> HostArray:
    def find_incomplete(backend: Backend, tiles: Tiles) -> list[tuple[slice, Array]]:
        """Only among the rows at hand, which on a cluster are few of all."""
        found: list[tuple[slice, Array]] = []
        for rows, _, raw in tiles:
            absent = backend.xp.isnan(_stored_values(raw))
            if is_sparse(raw):
                absent = backend.matmul(with_values(raw, absent.astype(F64)), backend.xp.ones((raw.shape[1], 1))) > 0
            incomplete = absent.any(axis=1)
            if found and rows == ALL:  # Blocks of columns all have the same rows.
                incomplete |= found.pop()[1]
            found.append((rows, incomplete))
        return found

    complete = np.ones(reader.source.shape[0], bool)
    for rows, incomplete in reader.fold(find_incomplete, add):
        complete[rows] &= ~reader.backend.to_host(incomplete)
    return complete


def _observed_mean(reader: BlockReader, weights: RowValues | None, has_missing: bool) -> HostArray:
    """Each column's weighted mean over the values that it has: 0 if it has none.

    A mean that fills missing values must be right to the last digit, or a constant column would vary.
    """
    d = reader.source.shape[1]
    refines = has_missing and not fits_float32(reader.source.dtype)

    def work(backend: Backend, tiles: Tiles) -> tuple[Array, Array]:
        means, counts = backend.xp.zeros((2, d))
        for rows, columns, raw in tiles:
            own = backend.xp.ones(raw.shape[0]) if weights is None else weights.on(backend)[rows].astype(F64)
            part = _block_mean(backend, raw, own, has_missing, refines)
            means[columns], counts[columns] = _merge_means((means[columns], counts[columns]), part)
        return means, counts

    means = reader.backend.to_host(reader.fold(work, _merge_means)[0])
    if not np.isfinite(means).all():
        refuse_bad_values(reader, allow_nan=has_missing)
    return means


def _block_mean(backend: Backend, raw: Array, weights: Array, has_missing: bool, refines: bool) -> tuple[Array, Array]:
    """Means and total weights, by the corrected two-pass method if it `refines`."""
    xp = backend.xp
    total_weight = weights.sum()
    raw = summed(raw.tocsr()) if refines and is_sparse(raw) else raw

    def sums(values: Array) -> Array:
        values = values.astype(F64, copy=False)
        return _column_sums(backend, with_values(raw, values) if is_sparse(raw) else values, weights)

    def other_weight(part: Array) -> Array:
        rest = total_weight - part
        return rest * (rest > _WEIGHT_ROUNDING * total_weight)

    values = _stored_values(raw)
    counts = total_weight * xp.ones(raw.shape[1])
    if has_missing:
        absent = xp.isnan(values)
        counts = other_weight(sums(absent))
        values = xp.where(absent, 0, values).astype(F64, copy=False)
    divisors = counts + (counts == 0)
    means = sums(values) / divisors
    if refines:
        values -= means[raw.indices] if is_sparse(raw) else means
        values *= ~absent
        residuals = sums(values)
        if is_sparse(raw):
            residuals -= means * other_weight(sums(xp.ones(len(values))))  # of the zeros that are not stored
        means += residuals / divisors
    return means, counts


def _merge_means(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Chan's update, which leaves equal means exactly as they are."""
    counts = first[1] + second[1]
    return first[0] + (second[0] - first[0]) * (second[1] / (counts + (counts == 0))), counts


def sparse_moments(reader: BlockReader, steps: BlockSteps, n_samples: float) -> tuple[HostArray, HostArray, HostArray]:
    """Shift, sums and squares of a sparse matrix. Only a nearly full column can have a mean that needs a shift."""
    sums, squares = _sparse_sums(reader, replace(steps, shift=None))
    needs_shift = sums * (sums / n_samples) * (1 + 1 / SMALL_MEAN) > squares
    shift = representable_shift(np.where(needs_shift, sums / n_samples, 0), steps.storage_dtype)
    if needs_shift.any():
        sums, squares = _sparse_sums(reader, replace(steps, shift=shift))
    return shift, sums, squares


def _sparse_sums(reader: BlockReader, steps: BlockSteps) -> tuple[HostArray, ...]:
    d = reader.source.shape[1]

    def work(backend: Backend, tiles: Tiles) -> tuple[Array, ...]:
        preprocessor = BlockPreprocessor(steps, backend, F64)
        sums, squares = backend.xp.zeros((2, d))
        for rows, columns, raw in tiles:
            block = summed(preprocessor.unweighted(raw, columns))
            weights = preprocessor.weights(rows)
            sums[columns] += _column_sums(backend, block, weights)
            squares[columns] += _column_sums(backend, with_values(block, block.data**2), weights)
        return sums, squares

    return tuple(map(reader.backend.to_host, reader.fold(work, add_each)))
