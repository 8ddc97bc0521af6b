"""Apply each member's model to that member's rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpupca._types import F32, F64, Array, is_integer, is_long, result_dtype
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import Backend, Feed
from gpupca.backends.stacks import stacks_on
from gpupca.batched.fit import BadMember
from gpupca.batched.inputs import Batch, Group, as_index, open_weights
from gpupca.batched.outputs import like_input, opened
from gpupca.batched.plan import Plan, choose_backend, make_plan, stored_bytes
from gpupca.batched.result import BatchModel
from gpupca.fit.run import Retries
from gpupca.inputs.opening import check_names
from gpupca.model import conventions
from gpupca.options import Options
from gpupca.preprocess.validation import first_bad_value
from gpupca.progress import Progress, progress_bar
from gpupca.sources import tensors
from gpupca.sources.base import ROWS, Blocking
from gpupca.transform import gradients
from gpupca.transform.job import narrowest, overflow


class BlockFunction:
    """Some members' models, put on one device."""

    def __init__(
        self, model: BatchModel, places: Array, backend: Backend, options: Options, long: bool = False
    ) -> None:
        self.stacks, self.model, self.whiten, self.long = stacks_on(backend), model, options.whiten, long

        def put(array: Array) -> Array:
            with model.home.active():
                part = array[places]
            return backend.asarray(part)

        members = model.members
        self.axes, self.mean = put(members.axes), put(members.mean)
        self.scale = None if members.scale is None else put(members.scale)
        component_std, is_nonnull = put(members.component_std), put(members.is_nonnull)
        self.gain = conventions.whitening_scale(backend.xp, component_std, is_nonnull, options.whiten_epsilon)[:, None]

    def scores(self, raw: Array) -> Array:
        low = raw & 4095 if self.long else None  # Float64 cannot hold these bits until the mean is off.
        block = self.stacks.widen(raw if low is None else raw - low)
        if self.model.missing == "mean":
            block = self.stacks.xp.where(self.stacks.xp.isnan(block), self.mean[:, None], block)
        if self.model.center:
            block -= self.mean[:, None]
        if low is not None:
            block += low
        right = self.axes.mT if self.scale is None else self.axes.mT / self.scale[..., None]
        scores = self.stacks.matmul(block, right * self.gain if self.whiten else right)
        return self.stacks.matmul(scores, self.axes) if self.whiten == "zca" else scores

    def rows(self, raw: Array) -> Array:
        scores = self.stacks.widen(raw)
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
    return _run(BlockFunction.scores, (d, d if options.whiten == "zca" else k), model, batch, options, out, weights)


def inverse_transform(model: BatchModel, batch: Batch, options: Options, out: Any = None) -> Any:
    _, k, d = model.members.axes.shape
    return _run(BlockFunction.rows, (d if options.whiten == "zca" else k, d), model, batch, options, out, None)


def _run(
    step: Callable[[BlockFunction, Array], Array],
    widths: tuple[int, int],
    model: BatchModel,
    batch: Batch,
    options: Options,
    out: Any,
    weights: Any,
) -> Any:
    retries = Retries("batch-transform", options)
    with devices.Job(batch.like):
        while True:
            with retries:
                job = _Pass(step, widths, model, batch, retries)
                if step is BlockFunction.scores:
                    check_names(batch.names, model.parameters.get("feature_names"))
                return job.run(out, weights)


class _Pass:
    def __init__(
        self,
        step: Callable[[BlockFunction, Array], Array],
        widths: tuple[int, int],
        model: BatchModel,
        batch: Batch,
        retries: Retries,
    ) -> None:
        self.retries = retries
        options = retries.options
        if batch.shape != model.shape or batch.columns != widths[0]:
            wanted = ", ".join(map(str, (*model.shape, "rows", widths[0])))
            given = ", ".join(map(str, (*batch.shape, "rows", batch.columns)))
            raise ValueError(f"X has shape ({given}), but this model takes ({wanted}): one matrix for each member.")
        self.step, self.width, self.model, self.batch, self.options = step, widths[1], model, batch, options
        self.dtype = model.dtype if result_dtype(batch.dtype) == F32 else F64
        self.gaps = model.missing == "drop" or (step is BlockFunction.scores and model.missing == "mean")
        flops = 2 * stored_bytes(batch) / batch.dtype.itemsize * (self.width + 64)
        self.backend = choose_backend("batch-transform", batch, options, flops / CPU.speeds.float64)

    def run(self, out: Any, weights: Any) -> Any:
        results, batch = self._results(out, weights), self.batch
        if batch.lengths is None:
            return gradients.attach(results, batch.given, partial(self._gradient, slice(None)))
        return [
            gradients.attach(own, member, partial(self._gradient, slice(at, at + 1)))
            for at, (own, member) in enumerate(zip(results, batch.given, strict=True))
        ]

    def _gradient(self, places: slice, given: Any, weights: Any) -> Any:
        """The same kernel, with PyTorch's operations."""
        backend, kernel = gradients.Torch(given), BlockFunction(self.model, places, CPU, self.options)
        arrays = {name: backend.asarray(part) for name, part in vars(kernel).items() if isinstance(part, np.ndarray)}
        vars(kernel).update(arrays, stacks=backend)
        stack = (len(kernel.axes), *given.shape[-2:])
        return backend.gradient(lambda rows: self.step(kernel, rows.reshape(stack)), given, weights, False)

    def _results(self, out: Any, weights: Any) -> Any:
        batch, home = self.batch, self.batch.home
        if out is None and batch.lengths is None:
            out = tensors.empty_tensor(batch.like, (*batch.shape, batch.groups[0].rows, self.width), self.dtype)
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
                raise options.over_budget(plan.bytes, plan.memory)
            rows //= 2

    def _fill(self, group: Group, weights: Group | None, out: Array, progress: Progress | None) -> None:
        size, plan = self._plan(group, self.options)
        self.retries.peak = plan.bytes
        for rows in Blocking(ROWS, size).spans(group.rows):
            blocks = plan.blocks(group, rows, progress, self.batch.columns * self.batch.dtype.itemsize)
            work = self._work(group, weights, rows, narrowest(out.dtype))
            with self.backend.active():
                self.backend.map(blocks, work, tensors.sink(out[:, rows], self.backend))

    def _work(self, group: Group, weights: Group | None, rows: slice, dtype: Any) -> Callable[[Backend, Feed], Feed]:
        def work(backend: Backend, feed: Feed) -> Feed:
            for span, raw in feed:
                members = group.members[span]
                kernel = BlockFunction(self.model, as_index(members), backend, self.options, is_long(raw.dtype))
                piece = self.step(kernel, raw).astype(dtype, copy=False)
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
        if not is_integer(self.batch.dtype) and (
            bad := first_bad_value(backend, values.reshape(-1, columns), self.gaps)
        ):
            member, row = divmod(bad[0], rows)
            raise BadMember(bad[2], first_row + row, bad[1], self.batch.index(members[member]))
        if (~xp.isfinite(piece) & used & xp.isfinite(values).all(axis=2, keepdims=True)).any():
            raise overflow(piece.dtype)
