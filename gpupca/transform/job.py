"""Run a kernel over one source, in blocks that fit."""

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
from gpupca.progress import Progress
from gpupca.solvers.costs import DeviceSpec, MemoryCost, fit_blocks, reading_seconds
from gpupca.sources import tensors
from gpupca.sources.base import COLUMNS, ROWS, Blocking, BlockReader, Source, Tiles, add_each
from gpupca.sources.dense import ArraySource
from gpupca.transform.functions import Arithmetic, BlockFunction, Projection, Scores, Whitening

_LONGEST_FLOAT32_SUM = 2**13  # A sparse product adds a whole row in one sum, where repeated values round one way.
_KEPT_KERNELS: WeakKeyDictionary[Model, dict[Any, BlockFunction]] = WeakKeyDictionary()


def output_dtype(model: Model, stored: DType) -> DType:
    return model.dtype if result_dtype(stored) == F32 else F64


def arithmetic_for(kind: type[BlockFunction], model: Model, stored: DType, sparse: bool) -> Arithmetic:
    narrow = fits_float32(stored) and kind.suits_float32(model)
    if narrow and sparse:  # Their products are long, plain sums, with the mean still in them.
        size = np.linalg.norm(np.hypot(model.mean, model.feature_std) / (1 if model.scale is None else model.scale))
        narrow = bool(conventions.float32_suffices(size / 2, model.component_std[model.is_nonnull], model.tol).all())
    return Arithmetic(stored, sparse, F32 if narrow else F64)


def kernels_of(kind: type[BlockFunction], model: Model, arithmetic: Arithmetic) -> Callable[[Backend], BlockFunction]:
    """One kernel per device. A small model's is kept for the CPU, since making it costs more than a few rows do."""
    return partial(_kernel_on, {}, kind, model, arithmetic)  # A closure would take the kept kernels to Dask's workers.


def _kernel_on(
    made: dict[Any, BlockFunction], kind: type[BlockFunction], model: Model, arithmetic: Arithmetic, backend: Backend
) -> BlockFunction:
    store = _KEPT_KERNELS.setdefault(model, {}) if backend is CPU and model.components.size <= 2**20 else made
    key = (kind, arithmetic, backend.name)
    if key not in store:
        store[key] = kind(model, backend, arithmetic)
    return store[key]


def _longest_row(source: Source) -> float:
    """Its number of non-zeros; or, where only the average is at hand, several times that."""
    if source.shape[1] <= _LONGEST_FLOAT32_SUM:
        return source.shape[1]
    if (pointers := source.indptr(ROWS)) is not None:
        return np.diff(pointers).max(initial=0)
    return 8 * (source.nonzeros or 0) / max(source.shape[0], 1)


class TransformJob:
    def __init__(self, kind: type[BlockFunction], model: Model, source: Source, options: Options) -> None:
        self.kind, self.model, self.source, self.options = kind, model, source, options
        self.layout = source.storage
        self.arithmetic = arithmetic_for(kind, model, source.dtype, source.nonzeros is not None)
        if self.arithmetic.sparse and _longest_row(source) > _LONGEST_FLOAT32_SUM:
            self.arithmetic = self.arithmetic._replace(dtype=F64)
        self.width = kind.widths(model)[1]
        flops = 2 * max(self.layout.n_values, source.shape[0] * self.width) * (model.n_components + 32)
        self.seconds = flops / CPU.speeds.float32 * (self.arithmetic.dtype.itemsize / 4)
        if source.nonzeros is not None:
            self.seconds *= CPU.speeds.float32 / CPU.speeds.sparse
        self.backend = choose_backend("transform", source, options, self.seconds)
        self.gaps = model.missing == "drop" or (kind.takes_features and model.missing == "mean")

    def blocking(self, options: Options) -> tuple[Blocking, float]:
        """Rows, unless they are too long or lie across the grain, when scores can be summed over columns."""
        (n, d), k, layout = self.source.shape, self.model.n_components, self.layout
        stored, block = layout.n_values / max(n, 1), self.backend.block_bytes / self.arithmetic.dtype.itemsize
        copies = self.model.components.dtype != self.arithmetic.dtype or self.backend is not CPU
        fixed = 32 * self.model.n_features + self.model.components.size * self.arithmetic.dtype.itemsize * copies
        needs = {ROWS: MemoryCost(fixed, 0, 24 * (stored + k + self.width), max(block / max(stored, self.width), 256))}
        if self.kind is Scores and not self.source.remote:  # Each task would return scores for all rows.
            needs[COLUMNS] = MemoryCost(
                8 * n * k, 24 * n * k, 24 * (layout.n_values / d + k), max(block * d / max(layout.n_values, 1), 1024)
            )
        memory = options.budget(self.backend, fixed + 8 * needs[ROWS].per_vector * min(needs[ROWS].best_block_size, n))
        machine, costs = DeviceSpec.of(self.backend, options.threads, memory), []
        for axis, need in needs.items():
            size, n_threads, peak = fit_blocks(layout, axis, need, machine, self.seconds)
            # Each block also costs a sweep over the axes, or over the scores.
            sweeps = math.ceil(layout.shape[axis] / size) * layout.shape[1 - axis] * k * (4 + 12 * axis)
            seconds = (
                reading_seconds(layout._replace(conversion_bytes=0), axis, size, machine.speeds)
                + sweeps / machine.speeds.memory
            )
            costs.append(
                (
                    peak if peak > memory else 0,
                    seconds + (1e-3 + self.seconds / 4) * axis,
                    peak,
                    Blocking(axis, size, n_threads),
                )
            )
        excess, _, peak, blocking = min(costs, key=lambda cost: cost[:2])
        if excess:
            raise options.over_budget(peak, memory)
        return blocking, peak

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
        for dtype in dict.fromkeys([self.arithmetic.dtype, F64]):
            try:
                return (self._by_rows if blocking.axis == ROWS else self._by_columns)(
                    self.arithmetic._replace(dtype=dtype), blocking, out, stored
                )
            except PrecisionError:
                refuse_bad_values(BlockReader(self.source, self.backend, replace(blocking, tick=None)), self.gaps)
        raise overflow(stored)

    def _by_rows(self, arithmetic: Arithmetic, blocking: Blocking, out: Sink, stored: DType) -> None:
        work = partial(_mapped, kernels_of(self.kind, self.model, arithmetic), self._drops(), stored)
        self.source.map(self.backend, blocking, work, out)

    def _by_columns(self, arithmetic: Arithmetic, blocking: Blocking, out: Sink, stored: DType) -> None:
        model, n, drops = self.model, self.source.shape[0], self._drops()

        def work(backend: Backend, tiles: Tiles) -> tuple[Array, ...]:
            scores, total = backend.xp.zeros((n, model.n_components)), 0.0
            for _, columns, raw in tiles:
                piece = Projection(model, backend, arithmetic, columns)(raw)
                total += _finite_checksum(backend, raw, piece, drops, F64)
                scores += piece
            _require_finite(total)
            return (scores,)

        (scores,) = BlockReader(self.source, self.backend, blocking).fold(work, add_each)
        whiten = partial(_mapped, kernels_of(Whitening, model, arithmetic), drops, stored)
        ArraySource(scores).map(self.backend, Blocking(ROWS, max(blocking.size * n // self.width, 1)), whiten, out)

    def _drops(self) -> bool:
        """Whether a row with a gap gives a row of NaN."""
        return self.model.missing == "drop"


def narrowest(dtype: Any) -> DType:
    """The float type that limits results which are computed in float64 and stored as `dtype`."""
    return np.dtype(f"f{min(np.dtype(dtype).itemsize, 8)}")


def overflow(dtype: DType) -> ValueError:
    mend = "Are they in the units of the fit?" + " If so, give float64 data and output." * (dtype != F64)
    return ValueError(f"The values are too large: the results overflow {dtype}. {mend}")


def _mapped(
    kernel_on: Callable[[Backend], BlockFunction], drops: bool, stored: DType, backend: Backend, feed: Feed
) -> Feed:
    kernel, total = kernel_on(backend), 0.0
    for span, raw in feed:
        piece = kernel(raw)
        total += _finite_checksum(backend, raw, piece, drops, stored)
        yield span, piece
    _require_finite(total)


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
