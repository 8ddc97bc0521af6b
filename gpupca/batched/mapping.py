"""Apply each member's model to that member's rows."""

from collections.abc import Callable
from typing import Any

from gpupca.backends.base import Array, Backend, Feed
from gpupca.backends.cpu import CPU
from gpupca.backends.stacks import stacks_on
from gpupca.batched.fitting import BadMember
from gpupca.batched.inputs import Batch, Group, as_index, open_weights
from gpupca.batched.model import BatchModel
from gpupca.batched.outputs import like_input, opened
from gpupca.batched.planning import Plan, choose_backend, make_plan, stored_bytes
from gpupca.engine import Options
from gpupca.engine.ladder import shrinking
from gpupca.engine.planning import refusal
from gpupca.engine.progress import Progress, progress_bar
from gpupca.model import rules
from gpupca.sources import foreign
from gpupca.sources.base import ROWS, Cut
from gpupca.sources.dtypes import F32, F64, is_whole, result_dtype
from gpupca.views.reader import first_bad_value


class Kernel:
    """Some members' models, put on one device."""

    def __init__(self, model: BatchModel, places: Array, backend: Backend, options: Options) -> None:
        self.stacks, self.model, self.whiten = stacks_on(backend), model, options.whiten

        def put(array: Array) -> Array:
            with model.home.active():
                part = array[places]
            return backend.asarray(part)

        members = model.members
        self.axes, self.mean = put(members.axes), put(members.mean)
        self.scale = None if members.scale is None else put(members.scale)
        deviations, live = put(members.deviations), put(members.live)
        self.gain = rules.whitening_gain(backend.xp, deviations, live, options.whiten_epsilon)[:, None]

    def scores(self, block: Array) -> Array:
        """`block` is overwritten."""
        if self.model.missing == "mean":
            block = self.stacks.xp.where(self.stacks.xp.isnan(block), self.mean[:, None], block)
        if self.model.center:
            block -= self.mean[:, None]
        right = self.axes.mT if self.scale is None else self.axes.mT / self.scale[..., None]
        scores = self.stacks.matmul(block, right * self.gain if self.whiten else right)
        return self.stacks.matmul(scores, self.axes) if self.whiten == "zca" else scores

    def rows(self, scores: Array) -> Array:
        if self.whiten == "zca":
            scores = self.stacks.matmul(scores, self.axes.mT)
        right = self.axes * ((self.gain > 0) / (self.gain + (self.gain == 0))).mT if self.whiten else self.axes
        rows = self.stacks.matmul(scores, right if self.scale is None else right * self.scale[:, None])
        if self.model.center:
            rows += self.mean[:, None]
        return rows


def transform(model: BatchModel, batch: Batch, options: Options, out: Any = None, weights: Any = None) -> Any:
    """Rows to which `weights` give none may hold NaN."""
    _, k, d = model.members.axes.shape
    return _Pass(Kernel.scores, (d, d if options.whiten == "zca" else k), model, batch, options).run(out, weights)


def inverse_transform(model: BatchModel, batch: Batch, options: Options, out: Any = None) -> Any:
    _, k, d = model.members.axes.shape
    return _Pass(Kernel.rows, (d if options.whiten == "zca" else k, d), model, batch, options).run(out, None)


class _Pass:
    def __init__(
        self,
        step: Callable[[Kernel, Array], Array],
        widths: tuple[int, int],
        model: BatchModel,
        batch: Batch,
        options: Options,
    ) -> None:
        if batch.shape != model.shape or batch.columns != widths[0]:
            wanted = ", ".join(map(str, (*model.shape, "rows", widths[0])))
            given = ", ".join(map(str, (*batch.shape, "rows", batch.columns)))
            raise ValueError(f"X has shape ({given}), but this model takes ({wanted}): one matrix for each member.")
        self.step, self.width, self.model, self.batch, self.options = step, widths[1], model, batch, options
        self.dtype = model.dtype if result_dtype(batch.dtype) == F32 else F64
        self.gaps = model.missing == "drop" or (step is Kernel.scores and model.missing == "mean")
        flops = 2 * stored_bytes(batch) / batch.dtype.itemsize * (self.width + 64)
        self.backend = choose_backend(batch, options, flops / CPU.speeds.float64)

    def run(self, out: Any, weights: Any) -> Any:
        batch, home = self.batch, self.batch.home
        if out is None and batch.lengths is None:
            out = foreign.empty_tensor(batch.like, (*batch.shape, batch.groups[0].rows, self.width), self.dtype)
        if out is not None:
            with opened(out, batch, self.width, self.dtype) as target:
                self._fill_all([target], weights)
            return out
        with home.active():
            stacks = [home.xp.empty((len(each.members), each.rows, self.width), self.dtype) for each in batch.groups]
        self._fill_all(stacks, weights)
        with home.active():
            return like_input(stacks, batch)

    def _fill_all(self, targets: list[Any], weights: Any) -> None:
        with progress_bar(self.options, "transform", stored_bytes(self.batch)) as progress:
            for group, theirs, target in zip(
                self.batch.groups, open_weights(weights, self.batch), targets, strict=True
            ):
                if group.rows:
                    self._fill(group, theirs, target, progress)

    def _plan(self, group: Group, options: Options) -> tuple[int, Plan]:
        """Also the rows to take at a time: all, unless a member is too long."""
        longest, model_bytes = max(self.batch.columns, self.width), 24 * self.model.members.axes[0].size
        rows = min(group.rows, max(self.backend.block_bytes // (8 * longest), 256))
        while True:
            held = model_bytes + 40 * rows * longest
            best = self.backend.block_bytes / (8 * rows * longest)
            plan = make_plan(self.backend, options, self.batch, group, rows, 1, held, best)
            if plan.bytes <= plan.memory:
                return rows, plan
            if rows == 1:
                raise refusal(plan.bytes, plan.memory, options)
            rows //= 2

    def _fill(self, group: Group, weights: Group | None, out: Array, progress: Progress | None) -> None:
        def attempt(options: Options) -> None:
            size, plan = self._plan(group, options)
            for rows in Cut(ROWS, size).spans(group.rows):
                blocks = plan.blocks(group, rows, progress, self.batch.columns * self.batch.dtype.itemsize)
                with self.backend.active():
                    self.backend.map(blocks, self._work(group, weights, rows), foreign.sink(out[:, rows], self.backend))

        shrinking(attempt, self.options, lambda options: self._plan(group, options)[1].bytes)

    def _work(self, group: Group, weights: Group | None, rows: slice) -> Callable[[Backend, Feed], Feed]:
        def work(backend: Backend, feed: Feed) -> Feed:
            for span, raw in feed:
                members = group.members[span]
                kernel = Kernel(self.model, as_index(members), backend, self.options)
                piece = self.step(kernel, kernel.stacks.widen(raw)).astype(self.dtype, copy=False)
                if not backend.xp.isfinite(piece.sum()):
                    used = True if weights is None else backend.asarray(weights.read(span, rows)) != 0
                    self._refuse_bad_values(backend, raw, piece, used, members, rows.start)
                yield span, piece

        return work

    def _refuse_bad_values(
        self, backend: Backend, raw: Array, piece: Array, used: Array, members: Array, first_row: int
    ) -> None:
        xp, (_, rows, columns) = backend.xp, raw.shape
        values = xp.where(xp.asarray(used), raw.astype(F64), 0.0)
        if not is_whole(self.batch.dtype) and (bad := first_bad_value(backend, values.reshape(-1, columns), self.gaps)):
            member, row = divmod(bad[0], rows)
            raise BadMember(bad[2], first_row + row, bad[1], self.batch.index(members[member]))
        if (~xp.isfinite(piece) & used & xp.isfinite(values).all(axis=2, keepdims=True)).any():
            raise ValueError(
                f"The values are too large: the results overflow {self.dtype}. Are they in the units of the fit?"
            )
