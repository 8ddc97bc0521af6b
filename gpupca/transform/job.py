"""Run a block function over one source, in blocks that fit."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpupca._types import F32, F64, Array, DType, fits_float32, is_sparse, result_dtype
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import Backend, Feed, Sink
from gpupca.errors import PrecisionError
from gpupca.fit.plan import choose_backend
from gpupca.fit.run import Retries
from gpupca.model import Model, conventions
from gpupca.options import Options
from gpupca.preprocess.validation import refuse_bad_values
from gpupca.progress import Progress, progress_bar
from gpupca.solvers.costs import DeviceSpec, MemoryCost, fit_blocks, reading_seconds
from gpupca.sources import tensors
from gpupca.sources.base import COLUMNS, ROWS, Blocking, BlockReader, Source, Tiles, add_each
from gpupca.sources.dense import ArraySource
from gpupca.transform.functions import SMALL_MODEL, Arithmetic, BlockFunction, Projection, Scores, Whitening

_LONGEST_FLOAT32_SUM = 2**13  # A sparse product adds a whole row in one sum, where repeated values round one way.
_KEPT: WeakKeyDictionary[Model, dict[Any, BlockFunction]] = WeakKeyDictionary()


def output_dtype(model: Model, stored: DType) -> DType:
    return model.dtype if result_dtype(stored) == F32 else F64


def arithmetic_for(kind: type[BlockFunction], model: Model, stored: DType, sparse: bool) -> Arithmetic:
    narrow = fits_float32(stored) and kind.suits_float32(model)
    if narrow and sparse:  # Their products are long, plain sums, with the mean still in them.
        size = np.linalg.norm(np.hypot(model.mean, model.feature_std) / (1 if model.scale is None else model.scale))
        narrow = bool(conventions.float32_suffices(size / 2, model.component_std[model.is_nonnull], model.tol).all())
    return Arithmetic(stored, sparse, F32 if narrow else F64)


def on_each_device(
    kind: type[BlockFunction], model: Model, arithmetic: Arithmetic
) -> Callable[[Backend], BlockFunction]:
    """A small model's function is kept for the CPU, since making it costs more than a few rows do."""
    return partial(_on_device, {}, kind, model, arithmetic)  # A closure would take the kept ones to Dask's workers.


def _on_device(
    made: dict[Any, BlockFunction], kind: type[BlockFunction], model: Model, arithmetic: Arithmetic, backend: Backend
) -> BlockFunction:
    store = _KEPT.setdefault(model, {}) if backend is CPU and model.components.size <= SMALL_MODEL else made
    key = (kind, arithmetic, backend.name)
    if key not in store:
        store[key] = kind(model, backend, arithmetic)
    return store[key]


def _longest_row(source: Source) -> float:
    """Its number of non-zeros; or, where only the average is at hand, several times that."""
    if source.shape[1] <= _LONGEST_FLOAT32_SUM:
        return source.shape[1]
    if (indptr := source.indptr(ROWS)) is not None:
        return np.diff(indptr).max(initial=0)
    return 8 * (source.nonzeros or 0) / max(source.shape[0], 1)


class TransformJob:
    def __init__(self, kind: type[BlockFunction], model: Model, source: Source, options: Options) -> None:
        self.kind = kind
        self.model = model
        self.source = source
        self.options = options
        self.storage = source.storage
        self.width = kind.widths(model)[1]
        self.arithmetic = arithmetic_for(kind, model, source.dtype, source.nonzeros is not None)
        if self.arithmetic.sparse and _longest_row(source) > _LONGEST_FLOAT32_SUM:
            self.arithmetic = self.arithmetic._replace(dtype=F64)
        flops = 2 * max(self.storage.n_values, source.shape[0] * self.width) * (model.n_components + 32)
        rate = CPU.speeds.sparse if self.arithmetic.sparse else CPU.speeds.float32
        self.seconds = flops / rate * (self.arithmetic.dtype.itemsize / 4)
        self.backend = choose_backend("transform", source, options, self.seconds)

    def blocking(self, options: Options) -> tuple[Blocking, float]:
        """By rows; or by columns, whose scores are summed, if rows are too long or slow to read. Also the bytes."""
        storage = self.storage._replace(conversion_bytes=0)
        k = self.model.n_components
        costs = self._memory_costs()
        by_rows = costs[ROWS]
        ample = by_rows.fixed + 8 * by_rows.per_vector * min(by_rows.best_block_size, storage.shape[0])
        device = DeviceSpec.of(self.backend, options.threads, options.budget(self.backend, ample))
        choices = []
        for axis, cost in costs.items():
            size, n_threads, peak = fit_blocks(self.storage, axis, cost, device, self.seconds)
            # Each block also costs a sweep over the components, or over the scores.
            swept = math.ceil(storage.shape[axis] / size) * storage.shape[1 - axis] * k * (4 + 12 * axis)
            seconds = reading_seconds(storage, axis, size, device.speeds) + swept / device.speeds.memory
            seconds += (1e-3 + self.seconds / 4) * axis
            choices.append((peak if peak > device.memory else 0, seconds, peak, Blocking(axis, size, n_threads)))
        excess, _, peak, blocking = min(choices, key=lambda choice: choice[:2])
        if excess:
            raise options.over_budget(peak, device.memory)
        return blocking, peak

    def _memory_costs(self) -> dict[int, MemoryCost]:
        n, d = self.source.shape
        k = self.model.n_components
        components = self.model.components
        dtype = self.arithmetic.dtype
        block_values = self.backend.block_bytes / dtype.itemsize
        is_copied = components.dtype != dtype or self.backend is not CPU
        fixed = 32 * self.model.n_features + components.size * dtype.itemsize * is_copied
        per_row = self.storage.n_values / max(n, 1)
        best_rows = max(block_values / max(per_row, self.width), 256)
        costs = {ROWS: MemoryCost(fixed, 0, 24 * (per_row + k + self.width), best_rows)}
        if self.kind is Scores and not self.source.remote:  # Each task would return scores for all rows.
            per_column = max(self.storage.n_values, 1) / d
            best_columns = max(block_values / per_column, 1024)
            costs[COLUMNS] = MemoryCost(8 * n * k, 24 * n * k, 24 * (per_column + k), best_columns)
        return costs

    def run_with_bar(self, out: Any) -> None:
        with progress_bar(self.options, "transform", self.storage.bytes) as progress:
            self.run(out, progress)

    def run(self, out: Any, progress: Progress | None = None) -> None:
        retries = Retries("transform", self.options)
        while self.source.shape[0]:
            with retries:
                if self.backend is not CPU:  # It is chosen again, in case the GPU has proved too full.
                    self.backend = choose_backend("transform", self.source, retries.options, self.seconds)
                blocking, retries.peak = self.blocking(retries.options)
                blocking = progress.blocking(self.source, blocking) if progress else blocking
                with self.backend.active(), np.errstate(all="ignore"):
                    return self._checked(blocking, tensors.sink(out, self.backend), narrowest(out.dtype))
        return None

    def _checked(self, blocking: Blocking, out: Sink, stored: DType) -> None:
        """Non-finite results come from a bad value, or else from overflow."""
        run = self._by_rows if blocking.axis == ROWS else self._by_columns
        for dtype in dict.fromkeys([self.arithmetic.dtype, F64]):
            try:
                return run(self.arithmetic._replace(dtype=dtype), blocking, out, stored)
            except PrecisionError:
                reader = BlockReader(self.source, self.backend, replace(blocking, tick=None))
                refuse_bad_values(reader, self.kind.allows_nan(self.model))
        raise overflow(stored)

    def _by_rows(self, arithmetic: Arithmetic, blocking: Blocking, out: Sink, stored: DType) -> None:
        work = partial(_mapped, on_each_device(self.kind, self.model, arithmetic), self.model.missing == "drop", stored)
        self.source.map(self.backend, blocking, work, out)

    def _by_columns(self, arithmetic: Arithmetic, blocking: Blocking, out: Sink, stored: DType) -> None:
        model = self.model
        n = self.source.shape[0]
        drops = model.missing == "drop"

        def work(backend: Backend, tiles: Tiles) -> tuple[Array, ...]:
            scores = backend.xp.zeros((n, model.n_components))
            checksum = 0.0
            for _, columns, raw in tiles:
                piece = Projection(model, backend, arithmetic, columns)(raw)
                checksum += _finite_checksum(backend, raw, piece, drops, F64)
                scores += piece
            _require_finite(checksum)
            return (scores,)

        (scores,) = BlockReader(self.source, self.backend, blocking).fold(work, add_each)
        whiten = partial(_mapped, on_each_device(Whitening, model, arithmetic), drops, stored)
        ArraySource(scores).map(self.backend, Blocking(ROWS, max(blocking.size * n // self.width, 1)), whiten, out)


def narrowest(dtype: Any) -> DType:
    """The float type that limits results which are computed in float64 and stored as `dtype`."""
    return np.dtype(f"f{min(np.dtype(dtype).itemsize, 8)}")


def overflow(dtype: DType) -> ValueError:
    hint = "Are they in the units of the fit?" + " If so, give float64 data and output." * (dtype != F64)
    return ValueError(f"The values are too large: the results overflow {dtype}. {hint}")


def _mapped(
    on_device: Callable[[Backend], BlockFunction], drops: bool, stored: DType, backend: Backend, feed: Feed
) -> Feed:
    """With `drops`, a row that has a missing value gives a row of NaN."""
    function = on_device(backend)
    checksum = 0.0
    for span, raw in feed:
        piece = function(raw)
        checksum += _finite_checksum(backend, raw, piece, drops, stored)
        yield span, piece
    _require_finite(checksum)


def _finite_checksum(backend: Backend, raw: Array, piece: Array, drops: bool, stored: DType) -> Array:
    """A number that is finite if `stored` holds the piece. It stays on the device, so that the loop never waits."""
    xp = backend.xp
    if drops:
        spoilt = xp.isinf(raw.data if is_sparse(raw) else raw).any() | xp.isinf(piece.astype(stored, copy=False)).any()
        return xp.where(spoilt, np.inf, 0.0)
    return 0 * piece.max().astype(stored) + 0 * piece.min().astype(stored) if piece.size else 0.0


def _require_finite(total: Array) -> None:
    if not math.isfinite(float(total)):
        raise PrecisionError("a result is not finite")
