"""Fit a batch: chunks of members side by side, then one at a time those that the stacks leave."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from gpupca._types import Array, result_dtype
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import FLOAT64, Backend, Feed
from gpupca.backends.stacks import stacks_on
from gpupca.batched import jacobi
from gpupca.batched import stacked as ladder
from gpupca.batched.chunk import Chunk
from gpupca.batched.inputs import Batch, Group, Member, as_index, open_weights
from gpupca.batched.plan import Plan, fit_seconds, fitting_backend, make_plan, stored_bytes
from gpupca.batched.result import ALONE, PRODUCTS, SVD, BatchModel, Members
from gpupca.errors import BadValue, PrecisionError
from gpupca.fit.run import Retries
from gpupca.fit.run import fit as fit_model
from gpupca.model import Report
from gpupca.options import Options, SampleSize
from gpupca.progress import Progress, progress_bar

_ALONE_SECONDS = 4e-3  # A member whose products take longer repays a plan, and float32 or Krylov, of its own.


class BadMember(BadValue):
    """A NaN or an infinity, with its member's index along the leading axes."""

    def __init__(self, value: float, row: int, column: int, member: tuple[int, ...]) -> None:
        super().__init__(value, row, column)
        self.member, self.args = member, (value, row, column, member)

    def __str__(self) -> str:
        return f"{_name(self.member)}: {super().__str__()}"


def _name(index: tuple[int, ...]) -> str:
    return f"Member {index[0] if len(index) == 1 else index}"


@contextmanager
def _naming(index: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except BadValue as bad:
        raise BadMember(bad.value, bad.row, bad.column, index) from None
    except (ValueError, PrecisionError) as error:
        raise type(error)(f"{_name(index)}: {error}") from error


def fit(batch: Batch, options: Options, weights: Any = None) -> BatchModel:
    retries = Retries("batch-fit", options)
    with devices.Job(batch.like):
        while True:
            with retries:
                return _fit(batch, weights, retries)


def _fit(batch: Batch, weights: Any, retries: Retries) -> BatchModel:
    options = retries.options
    started, groups = perf_counter(), list(zip(batch.groups, open_weights(weights, batch), strict=True))
    if weights is None or isinstance(options.n_components, (int, np.integer)):  # Refuse before any work.
        rows = max(group.rows for group in batch.groups) if weights is None else max(batch.columns, 2)
        options.problem(batch.dtype, SampleSize(rows, rows, batch.columns))
    backend = fitting_backend(batch, options)
    with progress_bar(options, "fit", stored_bytes(batch)) as progress:
        job = _Job(batch, replace(options, progress=False), backend, progress, weights is not None)
        for group, theirs in groups:
            job.fit_group(group, theirs, retries)
    with batch.home.active():
        members = job.results.gathered()
        counts = [int((members.precision == precision).sum()) for precision in (PRODUCTS, SVD, ALONE)]
        error = float(members.error.max())
    ways = zip(("stacked products", "stacked SVD", "single fits"), counts, strict=True)
    solver = ", ".join(f"{name} ({count:,})" for name, count in ways if count)
    precision = " and ".join(sorted(job.precisions | ({FLOAT64.name} if counts[ALONE] < batch.size else set())))
    report = Report(solver, backend.name, precision, job.passes, error, perf_counter() - started)
    dtype, tol = result_dtype(batch.dtype), options.tolerance(batch.dtype)
    return BatchModel(members, batch.shape, options.center, options.missing, dtype, tol, report, _parameters(options))


def _parameters(options: Options) -> dict[str, Any]:
    """The settings that are worth saving: those that do not describe one machine."""
    names = ("n_components", "center", "scale", "whiten", "whiten_epsilon", "missing", "tol")
    return {name: np.asarray(getattr(options, name)).tolist() for name in names} | {"svd_solver": options.solver}


class _Results:
    """Parts go straight into place if the number of components is known, and otherwise wait until it is."""

    def __init__(self, batch: Batch, k: int | None, scaled: bool) -> None:
        self.batch, self.scaled = batch, scaled
        self._whole = None if k is None else self._zeros(k)
        self._parts: list[tuple[Array, Members]] = []

    def _zeros(self, k: int) -> Members:
        with self.batch.home.active():
            return Members.zeros(self.batch.home.xp, self.batch.size, k, self.batch.columns, self.scaled)

    def add(self, places: Array, part: Members) -> None:
        home, places = self.batch.home, as_index(places)
        if self._whole is not None:
            return self._whole.store(home, places, part)
        part = part.narrowed(int(part.components.max()))
        with home.active():
            return self._parts.append((places, Members(*(a if a is None else home.asarray(a) for a in part))))

    def gathered(self) -> Members:
        if self._whole is None:
            self._whole = self._zeros(max(part.axes.shape[1] for _, part in self._parts))
            self._parts.reverse()
            while self._parts:
                self._whole.store(self.batch.home, *self._parts.pop())
        return self._whole


class _Job:
    def __init__(
        self, batch: Batch, options: Options, backend: Backend, progress: Progress | None, weighted: bool
    ) -> None:
        self.batch, self.options, self.backend, self.progress = batch, options, backend, progress
        self.preprocessing = options.preprocessing(batch.dtype, batch.columns)
        self.k = None if options.variance_ratio or options.n_components in (None, "mle") else int(options.n_components)
        known = self.k
        if options.n_components is None and not weighted and options.missing != "drop":
            known = min(max(group.rows for group in batch.groups), batch.columns)
        self.results = _Results(batch, known, options.scale is not False)
        self.passes, self.precisions = 1, set[str]()

    def fit_group(self, group: Group, weights: Group | None, retries: Retries) -> None:
        plan = self._plan(group, weights, self.options)
        retries.peak = plan.bytes
        left = self._side_by_side(group, weights, plan)
        for at in left:
            own = None if weights is None else CPU.to_host(weights.read(slice(at, at + 1), slice(0, group.length(at))))
            own = None if own is None else own[0, :, 0].astype(np.float64)
            with _naming(self.batch.index(group.members[at])):
                model = fit_model(Member(self.batch, group, at, own), self.options, own)
            self.results.add(group.members[at : at + 1], Members.of(model))
            self.passes = max(self.passes, model.report.passes)
            self.precisions.add(model.report.precision)
            if self.progress and len(left) == len(group.members):
                self.progress.advance(group.rows * self.batch.columns * self.batch.dtype.itemsize)

    def _plan(self, group: Group, weights: Group | None, options: Options) -> Plan:
        n, d = max(group.rows, 1), self.batch.columns
        order = min(n, d)
        k = self.k or (order if weights is None or options.variance_ratio else d)
        held = 8 * (
            6 * order**2 + 6 * k * d + 16 * (d + k) + 4 * n * (weights is not None or group.lengths is not None)
        )
        # Jacobi's many sweeps want a chunk that stays in cache; the other solvers want long calls.
        best = self.backend.block_bytes / (16 if order <= jacobi.LARGEST_ORDER else 4) / max(order**2, k * d)
        return make_plan(self.backend, options, self.batch, group, n, 48 * n * (d + 1), held, best)

    def _side_by_side(self, group: Group, weights: Group | None, plan: Plan) -> Any:
        """Returns the places in the group of the members that are left."""
        n, d, backend = group.rows, self.batch.columns, self.backend
        large = fit_seconds(backend, n, d) > _ALONE_SECONDS or plan.bytes > plan.memory
        if large or not n or self.options.n_components == "mle":
            return range(len(group.members))

        def work(backend: Backend, feed: Feed) -> list[int]:
            return [at for span, raw in feed for at in self._fit_chunk(backend, group, weights, span, raw, plan.step)]

        blocks = plan.blocks(group, slice(0, n), self.progress, d * self.batch.dtype.itemsize)
        with backend.active():
            return backend.fold(blocks, work, lambda first, second: first + second)

    def _fit_chunk(
        self, backend: Backend, group: Group, given: Group | None, span: slice, raw: Array, step: int
    ) -> Any:
        preprocessing, (n, d) = self.preprocessing, raw.shape[1:]
        xp, samples, weights = backend.xp, n, None
        if given is not None:
            weights = backend.asarray(given.read(span, slice(0, n)))
            samples = d if n >= d else float(weights.sum(axis=1, dtype=np.float64).max()) * (1 + 1e-12)
        elif group.lengths is not None:
            weights = (xp.arange(n) < backend.asarray(group.lengths[span])[:, None])[..., None]
        if not isinstance(preprocessing.scale, bool):
            preprocessing = replace(preprocessing, scale=backend.asarray(preprocessing.scale))
        width = self.k or (min(n, d) if self.options.variance_ratio or not samples >= 1 else int(min(samples, d)))
        chunk = Chunk(stacks_on(backend), raw, weights, preprocessing, self.options.missing, step)
        with suppress(np.linalg.LinAlgError):
            part = ladder.solve(chunk, self.options, width)
            self.results.add(group.members[span], part)
            return (span.start + xp.flatnonzero(part.precision == ALONE)).tolist()
        return range(span.start, span.stop)
