"""Run a kernel over one source, in blocks that fit."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpupca.backends.base import Array, Backend, Feed, Sink
from gpupca.backends.cpu import CPU
from gpupca.engine.kernels import Arithmetic, Kernel, Projection, Scores, Whitening
from gpupca.engine.options import Options
from gpupca.engine.planning import budget, choose_backend, refusal
from gpupca.engine.progress import Progress
from gpupca.engine.retries import on_card_or_cpu, shrinking
from gpupca.errors import PrecisionError
from gpupca.model import Model, rules
from gpupca.solvers.plan import Layout, Machine, Needs, cut_to_fit, reading_seconds
from gpupca.sources import foreign
from gpupca.sources.array import ArraySource
from gpupca.sources.base import COLUMNS, ROWS, Cut, Source
from gpupca.sources.dtypes import F32, F64, is_narrow, result_dtype
from gpupca.sources.sparse import is_sparse
from gpupca.views.reader import Reader, Tiles, add_each

_LONGEST_FLOAT32_SUM = 2**13  # A sparse product adds a whole row in one sum, where repeated values round one way.
_KEPT_KERNELS: WeakKeyDictionary[Model, dict[Any, Kernel]] = WeakKeyDictionary()


def output_dtype(model: Model, stored: np.dtype[Any]) -> np.dtype[Any]:
    return model.dtype if result_dtype(stored) == F32 else F64


def arithmetic_for(kind: type[Kernel], model: Model, stored: np.dtype[Any], sparse: bool) -> Arithmetic:
    narrow = is_narrow(stored) and kind.suits_float32(model)
    if narrow and sparse:  # Their products are long, plain sums, with the mean still in them.
        size = np.linalg.norm(np.hypot(model.mean, model.spread) / (1 if model.scale is None else model.scale))
        narrow = bool(rules.float32_suffices(size / 2, model.deviations[model.live], model.tol).all())
    return Arithmetic(stored, sparse, F32 if narrow else F64)


def kernels_of(kind: type[Kernel], model: Model, arithmetic: Arithmetic) -> Callable[[Backend], Kernel]:
    """One kernel per device. A small model's is kept for the CPU, since making it costs more than a few rows do."""
    return partial(_kernel_on, {}, kind, model, arithmetic)  # A closure would take the kept kernels to Dask's workers.


def _kernel_on(
    made: dict[Any, Kernel], kind: type[Kernel], model: Model, arithmetic: Arithmetic, backend: Backend
) -> Kernel:
    store = _KEPT_KERNELS.setdefault(model, {}) if backend is CPU and model.axes.size <= 2**20 else made
    key = (kind, arithmetic, backend.name)
    if key not in store:
        store[key] = kind(model, backend, arithmetic)
    return store[key]


def _longest_row(source: Source) -> float:
    """Its number of non-zeros; or, where only the average is at hand, several times that."""
    if source.shape[1] <= _LONGEST_FLOAT32_SUM:
        return source.shape[1]
    if (pointers := source.pointers(ROWS)) is not None:
        return np.diff(pointers).max(initial=0)
    return 8 * (source.nonzeros or 0) / max(source.shape[0], 1)


class Pass:
    def __init__(self, kind: type[Kernel], model: Model, source: Source, options: Options) -> None:
        self.kind, self.model, self.source, self.options = kind, model, source, options
        self.layout = Layout.of(source)
        self.arithmetic = arithmetic_for(kind, model, source.dtype, source.nonzeros is not None)
        if self.arithmetic.sparse and _longest_row(source) > _LONGEST_FLOAT32_SUM:
            self.arithmetic = self.arithmetic._replace(dtype=F64)
        self.width = kind.widths(model)[1]
        flops = 2 * max(self.layout.values, source.shape[0] * self.width) * (model.n_components + 32)
        self.seconds = flops / CPU.speeds.float32 * (self.arithmetic.dtype.itemsize / 4)
        if source.nonzeros is not None:
            self.seconds *= CPU.speeds.float32 / CPU.speeds.sparse
        self.backend = choose_backend("transform", source, options, self.seconds)
        self.gaps = model.missing == "drop" or (kind.takes_features and model.missing == "mean")

    def cut(self, options: Options) -> tuple[Cut, float]:
        """Rows, unless they are too long or lie across the grain, when scores can be summed over columns."""
        (n, d), k, layout = self.source.shape, self.model.n_components, self.layout
        stored, block = layout.values / max(n, 1), self.backend.block_bytes / self.arithmetic.dtype.itemsize
        copies = self.model.axes.dtype != self.arithmetic.dtype or self.backend is not CPU
        fixed = 32 * self.model.n_features + self.model.axes.size * self.arithmetic.dtype.itemsize * copies
        needs = {ROWS: Needs(fixed, 0, 24 * (stored + k + self.width), max(block / max(stored, self.width), 256))}
        if self.kind is Scores and not self.source.remote:  # Each task would return scores for all rows.
            needs[COLUMNS] = Needs(
                8 * n * k, 24 * n * k, 24 * (layout.values / d + k), max(block * d / max(layout.values, 1), 1024)
            )
        memory = budget(self.backend, options, fixed + 8 * needs[ROWS].per_line * min(needs[ROWS].best_size, n))
        machine, costs = Machine.of(self.backend, options.threads, memory), []
        for axis, need in needs.items():
            size, lanes, peak = cut_to_fit(layout, axis, need, machine, self.seconds)
            # Each block also costs a sweep over the axes, or over the scores.
            sweeps = math.ceil(layout.shape[axis] / size) * layout.shape[1 - axis] * k * (4 + 12 * axis)
            seconds = (
                reading_seconds(layout._replace(turn_bytes=0), axis, size, machine.speeds)
                + sweeps / machine.speeds.memory
            )
            costs.append(
                (peak if peak > memory else 0, seconds + (1e-3 + self.seconds / 4) * axis, peak, Cut(axis, size, lanes))
            )
        excess, _, peak, cut = min(costs, key=lambda cost: cost[:2])
        if excess:
            raise refusal(peak, memory, options)
        return cut, peak

    def run(self, out: Any, progress: Progress | None = None) -> None:
        def attempt(options: Options) -> None:
            cut = self.cut(options)[0]
            cut = progress.cut(self.source, cut) if progress else cut
            with self.backend.active(), np.errstate(all="ignore"):
                self._checked(cut, foreign.sink(out, self.backend), narrowest(out.dtype))

        def attempts(options: Options) -> None:
            if self.backend is not CPU:  # Chosen again, in case the card proves too full.
                self.backend = choose_backend("transform", self.source, options, self.seconds)
            shrinking(attempt, options, lambda options: self.cut(options)[1])

        if self.source.shape[0]:
            on_card_or_cpu("transform", attempts, self.options)

    def _checked(self, cut: Cut, out: Sink, stored: np.dtype[Any]) -> None:
        """Non-finite results come from a bad value, or else from overflow."""
        for dtype in dict.fromkeys([self.arithmetic.dtype, F64]):
            try:
                return (self._by_rows if cut.axis == ROWS else self._by_columns)(
                    self.arithmetic._replace(dtype=dtype), cut, out, stored
                )
            except PrecisionError:
                Reader(self.source, self.backend, replace(cut, tick=None)).refuse_bad_values(self.gaps)
        raise overflow(stored)

    def _by_rows(self, arithmetic: Arithmetic, cut: Cut, out: Sink, stored: np.dtype[Any]) -> None:
        work = partial(_mapped, kernels_of(self.kind, self.model, arithmetic), self._drops(), stored)
        self.source.map(self.backend, cut, work, out)

    def _by_columns(self, arithmetic: Arithmetic, cut: Cut, out: Sink, stored: np.dtype[Any]) -> None:
        model, n, drops = self.model, self.source.shape[0], self._drops()

        def work(backend: Backend, tiles: Tiles) -> tuple[Array, ...]:
            scores, total = backend.xp.zeros((n, model.n_components)), 0.0
            for _, columns, raw in tiles:
                piece = Projection(model, backend, arithmetic, columns)(raw)
                total += _witness(backend, raw, piece, drops, F64)
                scores += piece
            _require_finite(total)
            return (scores,)

        (scores,) = Reader(self.source, self.backend, cut).fold(work, add_each)
        whiten = partial(_mapped, kernels_of(Whitening, model, arithmetic), drops, stored)
        ArraySource(scores).map(self.backend, Cut(ROWS, max(cut.size * n // self.width, 1)), whiten, out)

    def _drops(self) -> bool:
        """Whether a row with a gap gives a row of NaN."""
        return self.model.missing == "drop"


def narrowest(dtype: Any) -> np.dtype[Any]:
    """The float type that limits results which are computed in float64 and stored as `dtype`."""
    return np.dtype(f"f{min(np.dtype(dtype).itemsize, 8)}")


def overflow(dtype: np.dtype[Any]) -> ValueError:
    mend = "Are they in the units of the fit?" + " If so, give float64 data and output." * (dtype != F64)
    return ValueError(f"The values are too large: the results overflow {dtype}. {mend}")


def _mapped(
    kernel_on: Callable[[Backend], Kernel], drops: bool, stored: np.dtype[Any], backend: Backend, feed: Feed
) -> Feed:
    kernel, total = kernel_on(backend), 0.0
    for span, raw in feed:
        piece = kernel(raw)
        total += _witness(backend, raw, piece, drops, stored)
        yield span, piece
    _require_finite(total)


def _witness(backend: Backend, raw: Array, piece: Array, drops: bool, stored: np.dtype[Any]) -> Array:
    """A number that is finite if `stored` holds the piece. It stays on the device, so that the loop never waits."""
    xp = backend.xp
    if drops:
        spoilt = xp.isinf(raw.data if is_sparse(raw) else raw).any() | xp.isinf(piece.astype(stored, copy=False)).any()
        return xp.where(spoilt, np.inf, 0.0)
    return 0 * piece.max().astype(stored) + 0 * piece.min().astype(stored) if piece.size else 0.0


def _require_finite(total: Array) -> None:
    if not math.isfinite(float(total)):
        raise PrecisionError("a result is not finite")
