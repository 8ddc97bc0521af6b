"""Apply each member's model to that member's rows, by the block functions of a single model."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpupca._types import F64, Array, DType, is_integer, is_long
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import Backend, Feed
from gpupca.backends.stacks import stacks_on
from gpupca.batched.inputs import BadMember, Batch, Group, as_index, open_weights
from gpupca.batched.plan import Plan, choose_backend, make_plan
from gpupca.batched.result import FittedBatch
from gpupca.files import atomic
from gpupca.fit.run import Retries
from gpupca.inputs.opening import check_names
from gpupca.inputs.overlap import Guard
from gpupca.model import Model
from gpupca.options import Options
from gpupca.preprocess.validation import first_bad_value
from gpupca.progress import Progress, progress_bar
from gpupca.sources import tensors
from gpupca.sources.base import ALL, ROWS, Blocking
from gpupca.sources.npy import NpySink
from gpupca.transform import gradients
from gpupca.transform.functions import Arithmetic, BlockFunction
from gpupca.transform.job import narrowest, output_dtype, overflow

_MIN_ROWS = 256  # of a member at a time, unless memory allows fewer


def apply(
    kind: type[BlockFunction], fitted: FittedBatch, batch: Batch, options: Options, out: Any = None, weights: Any = None
) -> Any:
    """Rows to which `weights` give none may hold NaN."""
    retries = Retries("batch-transform", options)
    with devices.Job(batch.like):
        while True:
            with retries:
                return _Job(kind, fitted, batch, retries).run(out, weights)


class _OnStacks:
    """As much of a backend as block functions use, for blocks of (members, rows, columns)."""

    project = Backend.project

    def __init__(self, backend: Backend) -> None:
        self._stacks = stacks_on(backend)
        self.name = backend.name
        self.xp = backend.xp
        self.asarray = backend.asarray
        self.matmul = self._stacks.matmul

    def shift(self, block: Array, shift: Array, factor: Array | None, dtype: DType) -> Array:
        block = self._stacks.widen(block)
        block -= shift[..., None, :]
        if factor is not None:
            block *= factor[..., None, :]
        return block


class _Job:
    def __init__(self, kind: type[BlockFunction], fitted: FittedBatch, batch: Batch, retries: Retries) -> None:
        self.kind = kind
        self.fitted = fitted
        self.batch = batch
        self.retries = retries
        model = self._model(ALL, None)
        takes, self.width = kind.widths(model)
        if batch.shape != fitted.shape or batch.n_features != takes:
            wanted = ", ".join(map(str, (*fitted.shape, "rows", takes)))
            given = ", ".join(map(str, (*batch.shape, "rows", batch.n_features)))
            raise ValueError(f"X has shape ({given}), but this model takes ({wanted}): one matrix for each member.")
        if kind.takes_features:
            check_names(batch.names, model.feature_names)
        self.dtype = output_dtype(model, batch.dtype)
        self.allows_nan = kind.allows_nan(model)
        flops = 2 * batch.bytes / batch.dtype.itemsize * (self.width + 64)
        self.backend = choose_backend("batch-transform", batch, retries.options, flops / CPU.speeds.float64)

    def run(self, out: Any, weights: Any) -> Any:
        batch = self.batch
        results = self._results(out, weights)
        if batch.lengths is None:
            return gradients.attach(results, batch.given, partial(self._gradient, ALL))
        return [
            gradients.attach(own, member, partial(self._gradient, slice(at, at + 1)))
            for at, (own, member) in enumerate(zip(results, batch.given, strict=True))
        ]

    def _model(self, places: Array, backend: Backend | None) -> Model:
        return self.fitted.model(places, backend, self.retries.options.whiten, self.retries.options.whiten_epsilon)

    def _gradient(self, places: slice, given: Any, weights: Any) -> Any:
        torch: Any = gradients.Torch(given)
        model = self._model(places, CPU)
        function = self.kind(model, torch, Arithmetic(F64, False, F64))
        shape = len(model.components), *given.shape[-2:]
        return torch.gradient(lambda rows: function(rows.reshape(shape)), given, weights, False)

    def _results(self, out: Any, weights: Any) -> Any:
        batch = self.batch
        if out is None and batch.lengths is None:
            out = tensors.empty_tensor(batch.like, (*batch.shape, batch.max_rows, self.width), self.dtype)
        if out is not None:
            with _opened(out, batch, self.width, self.dtype) as rows_of:
                self._fill_all([rows_of], weights)
            return out
        with batch.backend.active():
            shapes = [(len(group.members), group.rows, self.width) for group in batch.groups]
            stacks = [batch.backend.xp.empty(shape, self.dtype) for shape in shapes]
        self._fill_all([partial(_rows_of, stack) for stack in stacks], weights)
        with batch.backend.active():
            return _like_input(stacks, batch)

    def _fill_all(self, targets: list[Callable[[slice], Any]], weights: Any) -> None:
        """Each group's target gives the sink for some rows of all its members."""
        batch = self.batch
        with progress_bar(self.retries.options, "transform", batch.bytes) as progress:
            for group, theirs, rows_of in zip(batch.groups, open_weights(weights, batch), targets, strict=True):
                if group.rows:
                    self._fill(group, theirs, rows_of, progress)

    def _plan(self, group: Group) -> tuple[int, Plan]:
        """Also the rows to take at a time: all, unless a member is too long."""
        options = self.retries.options
        row_bytes = 8 * max(self.batch.n_features, self.width)
        n_rows = min(group.rows, max(self.backend.block_bytes // row_bytes, _MIN_ROWS))
        while n_rows:
            held = 32 * self.fitted.results.components[0].size + 5 * n_rows * row_bytes
            best = self.backend.block_bytes / (n_rows * row_bytes)
            plan = make_plan(self.backend, options, self.batch, group, n_rows, 1, held, best)
            if plan.bytes <= plan.memory:
                return n_rows, plan
            n_rows //= 2
        raise options.over_budget(plan.bytes, plan.memory)

    def _fill(
        self, group: Group, weights: Group | None, rows_of: Callable[[slice], Any], progress: Progress | None
    ) -> None:
        n_rows, plan = self._plan(group)
        self.retries.peak = plan.bytes
        for rows in Blocking(ROWS, n_rows).spans(group.rows):
            out = rows_of(rows)
            work = partial(self._work, group, weights, rows, narrowest(out.dtype))
            with self.backend.active():
                self.backend.map(plan.blocks(group, rows, progress), work, tensors.sink(out, self.backend))

    def _work(
        self, group: Group, weights: Group | None, rows: slice, dtype: DType, backend: Backend, feed: Feed
    ) -> Feed:
        on_stacks: Any = _OnStacks(backend)
        for span, raw in feed:
            members = group.members[span]
            arithmetic = Arithmetic(raw.dtype if is_long(raw.dtype) else F64, False, F64)
            function = self.kind(self._model(as_index(members), backend), on_stacks, arithmetic)
            piece = function(raw).astype(dtype, copy=False)
            if not backend.xp.isfinite(piece.sum()):
                is_used = True if weights is None else backend.asarray(weights.read(span, rows)) != 0
                self._refuse_bad_values(backend, raw, piece, is_used, members, rows.start)
            yield span, piece

    def _refuse_bad_values(
        self, backend: Backend, raw: Array, piece: Array, is_used: Array, members: Array, first_row: int
    ) -> None:
        xp = backend.xp
        values = xp.where(xp.asarray(is_used), raw.astype(F64), 0.0)
        flat = values.reshape(-1, raw.shape[2])
        if not is_integer(raw.dtype) and (place := first_bad_value(backend, flat, self.allows_nan)):
            row, column, value = place
            member, row = divmod(row, raw.shape[1])
            raise BadMember(value, first_row + row, column, self.batch.index(members[member]))
        if (~xp.isfinite(piece) & is_used & xp.isfinite(values).all(axis=2, keepdims=True)).any():
            raise overflow(piece.dtype)


def _like_input(stacks: list[Array], batch: Batch) -> Any:
    """From one stack for each group to one array with the batch's leading axes, or to a list."""
    if batch.lengths is None:
        return tensors.rewrap(stacks[0].reshape(*batch.shape, *stacks[0].shape[1:]), batch.like)
    each = {
        member: stack[at, : group.length(at)]
        for group, stack in zip(batch.groups, stacks, strict=True)
        for at, member in enumerate(group.members.tolist())
    }
    is_numpy = type(batch.like) is np.ndarray
    return [each[at] if is_numpy else tensors.rewrap(each[at], batch.like) for at in range(batch.size)]


def _rows_of(stack: Array, rows: slice) -> Array:
    return stack[:, rows]


@contextmanager
def _opened(out: Any, batch: Batch, width: int, dtype: DType) -> Iterator[Callable[[slice], Any]]:
    if batch.lengths is not None:
        raise ValueError("A list of matrices gives a list of results, which out cannot hold. Leave it out.")
    Guard(out).check(batch.given)
    shape = (*batch.shape, batch.max_rows, width)
    if isinstance(out, (str, os.PathLike)):
        if Path(out).suffix.lower() != ".npy":
            raise ValueError(f"Cannot write {out}: a batch's results have three or more axes. End its name with .npy.")
        with atomic(out) as draft, draft.open("wb") as file:
            yield partial(_RowsInFile, _StackFile(file, shape, dtype))
        return
    target = tensors.writable(out)
    if (
        not (hasattr(target, "flags") and target.flags.c_contiguous)
        or target.shape != shape
        or target.dtype.kind != "f"
    ):
        raise ValueError(f"out must be a .npy path, or a float array in C order of shape {shape}.")
    with devices.backend_of(tensors.device_id(target)).active():
        target = target.reshape(batch.size, *shape[-2:])
    yield partial(_rows_of, target)


class _StackFile(NpySink):
    """The members' rows, one after another, under the header of the whole stack."""

    def __init__(self, file: Any, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape = shape
        super().__init__(file, shape[-1], dtype)

    def write_header(self) -> None:
        header = {"descr": np.lib.format.dtype_to_descr(self.dtype), "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(self._file, header)


class _RowsInFile:
    """The sink for some rows of every member."""

    def __init__(self, file: _StackFile, rows: slice) -> None:
        self._file = file
        self._first_row = rows.start
        self.dtype = file.dtype

    def __setitem__(self, members: slice, piece: Array) -> None:
        length = self._file.shape[-2]
        runs = piece.reshape(1, -1, piece.shape[2]) if piece.shape[1] == length else piece
        for member, run in enumerate(runs, members.start):
            start = member * length + self._first_row
            self._file[slice(start, start + len(run))] = run
