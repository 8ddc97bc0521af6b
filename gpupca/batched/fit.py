"""Fit a batch: chunks of members side by side, then one at a time those that the stacked solvers leave."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import add
from time import perf_counter
from typing import Any

import numpy as np

from gpupca._types import F64, Array, result_dtype
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import FLOAT64, Backend, Feed
from gpupca.backends.stacks import stacks_on
from gpupca.batched import stacked
from gpupca.batched.chunk import Chunk
from gpupca.batched.eigensolvers import JACOBI_ORDER
from gpupca.batched.inputs import BadMember, Batch, Group, Member, as_index, member_name, open_weights
from gpupca.batched.plan import Plan, fit_seconds, fitting_backend, make_plan
from gpupca.batched.result import INDIVIDUAL_FIT, FittedBatch, Results
from gpupca.errors import BadValue, Message, PrecisionError
from gpupca.fit import run
from gpupca.model import Report
from gpupca.options import WEIGHT_SLACK, Options, SampleSize
from gpupca.progress import Progress, progress_bar

_INDIVIDUAL_SECONDS = 4e-3  # A member whose products take longer repays a plan, and float32 or Krylov, of its own.
_METHODS = "stacked products", "stacked SVD", "single fits"
_SAVED = "n_components", "center", "scale", "whiten", "whiten_epsilon", "missing", "tol"  # not those of one machine


def fit(batch: Batch, options: Options, weights: Any = None) -> FittedBatch:
    group_weights = open_weights(weights, batch)
    if weights is None or isinstance(options.n_components, (int, np.integer)):  # Refuse before any work.
        n = batch.max_rows if weights is None else max(batch.n_features, 2)
        options.problem(batch.dtype, SampleSize(n, n, batch.n_features))
    retries = run.Retries("batch-fit", options)
    with devices.Job(batch.like):
        while True:
            with retries, progress_bar(options, "fit", batch.bytes) as progress:
                job = _Job(batch, replace(retries.options, progress=False), progress, weights is not None)
                for group, theirs in zip(batch.groups, group_weights, strict=True):
                    plan = job.plan(group, theirs)
                    retries.peak = plan.bytes
                    job.fit_group(group, theirs, plan)
                return job.fitted()


class _Job:
    def __init__(self, batch: Batch, options: Options, progress: Progress | None, weighted: bool) -> None:
        self.started = perf_counter()
        self.batch = batch
        self.options = options
        self.progress = progress
        self.backend = fitting_backend(batch, options)
        self.preprocessing = options.preprocessing(batch.dtype, batch.n_features)
        self.k = None if options.variance_ratio or options.n_components in (None, "mle") else int(options.n_components)
        self.passes = 1
        self.precisions: set[str] = set()  # of the individual fits

        # Parts go straight into place if the number of components is known, and otherwise wait until it is.
        has_all = options.n_components is None and not weighted and options.missing != "drop"
        width = min(batch.max_rows, batch.n_features) if has_all else self.k
        self._results = None if width is None else self._zeros(width)
        self._waiting: list[tuple[Array, Results]] = []

    def plan(self, group: Group, weights: Group | None) -> Plan:
        n = max(group.rows, 1)
        d = self.batch.n_features
        order = min(n, d)
        k = self.k or (order if weights is None or self.options.variance_ratio else d)
        has_weights = weights is not None or group.lengths is not None
        held = 8 * (6 * order**2 + 6 * k * d + 16 * (d + k) + 4 * n * has_weights)
        # Jacobi's many sweeps want a chunk that stays in cache; the other solvers want long calls.
        best = self.backend.block_bytes / (16 if order <= JACOBI_ORDER else 4) / max(order**2, k * d)
        return make_plan(self.backend, self.options, self.batch, group, n, 48 * n * (d + 1), held, best)

    def fit_group(self, group: Group, weights: Group | None, plan: Plan) -> None:
        left = self._fit_stacked(group, weights, plan)
        for at in left:
            own = None
            if weights is not None:
                own = CPU.to_host(weights.read(slice(at, at + 1), slice(0, group.length(at))))[0, :, 0].astype(F64)
            with _naming(self.batch.index(group.members[at])):
                model = run.fit(Member(self.batch, group, at, own), self.options, own)
            self._add(group.members[at : at + 1], Results.of(model))
            self.passes = max(self.passes, model.report.passes)
            self.precisions.add(model.report.precision)
            if self.progress and len(left) == len(group.members):
                self.progress.advance(group.rows * self.batch.row_bytes)

    def fitted(self) -> FittedBatch:
        batch = self.batch
        options = self.options
        results = self._results or self._zeros(max(part.components.shape[1] for _, part in self._waiting))
        while self._waiting:
            results.store(batch.backend, *self._waiting.pop(0))
        with batch.backend.active():
            counts = [int((results.method == method).sum()) for method in range(len(_METHODS))]
            error = float(results.error.max())
        solver = ", ".join(f"{name} ({count:,})" for name, count in zip(_METHODS, counts, strict=True) if count)
        precision = " and ".join(sorted(self.precisions.union([FLOAT64.name] * (counts[INDIVIDUAL_FIT] < batch.size))))
        report = Report(solver, self.backend.name, precision, self.passes, error, perf_counter() - self.started)
        parameters = {name: np.asarray(getattr(options, name)).tolist() for name in _SAVED}
        parameters |= {"svd_solver": options.solver} | ({"feature_names": batch.names} if batch.names else {})
        dtype = result_dtype(batch.dtype)
        tol = options.tolerance(batch.dtype)
        return FittedBatch(results, batch.shape, options.center, options.missing, dtype, tol, report, parameters)

    def _fit_stacked(self, group: Group, weights: Group | None, plan: Plan) -> Sequence[int]:
        """Returns the places in the group of the members that are left."""
        is_large = fit_seconds(self.backend, group.rows, self.batch.n_features) > _INDIVIDUAL_SECONDS
        if is_large or plan.bytes > plan.memory or not group.rows or self.options.n_components == "mle":
            return range(len(group.members))

        def work(backend: Backend, feed: Feed) -> list[int]:
            return [at for span, raw in feed for at in self._fit_chunk(backend, group, weights, span, raw, plan.step)]

        with self.backend.active():
            return self.backend.fold(plan.blocks(group, slice(0, group.rows), self.progress), work, add)

    def _fit_chunk(
        self, backend: Backend, group: Group, given: Group | None, span: slice, raw: Array, step: int
    ) -> Sequence[int]:
        xp = backend.xp
        _, n, d = raw.shape
        n_samples = n
        weights = None
        if given is not None:
            weights = backend.asarray(given.read(span, slice(0, n)))
            n_samples = d if n >= d else float(weights.sum(axis=1, dtype=F64).max()) * WEIGHT_SLACK
        elif group.lengths is not None:
            weights = (xp.arange(n) < backend.asarray(group.lengths[span])[:, None])[..., None]
        steps = self.preprocessing
        if not isinstance(steps.scale, bool):
            steps = replace(steps, scale=backend.asarray(steps.scale))
        width = self.k or int(min(n if self.options.variance_ratio or not n_samples >= 1 else n_samples, d))
        with suppress(np.linalg.LinAlgError):
            part = stacked.solve(Chunk(stacks_on(backend), raw, weights, steps, step), self.options, width)
            self._add(group.members[span], part)
            return (span.start + xp.flatnonzero(part.method == INDIVIDUAL_FIT)).tolist()
        return range(span.start, span.stop)

    def _zeros(self, k: int) -> Results:
        batch = self.batch
        with batch.backend.active():
            return Results.zeros(batch.backend.xp, batch.size, k, batch.n_features, self.options.scale is not False)

    def _add(self, places: Array, part: Results) -> None:
        backend = self.batch.backend
        if self._results:
            return self._results.store(backend, as_index(places), part)
        part = part.narrowed(int(part.n_components.max()))
        with backend.active():
            moved = Results(*(None if array is None else backend.asarray(array) for array in part))
        return self._waiting.append((as_index(places), moved))


@contextmanager
def _naming(index: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except BadValue as bad:
        raise BadMember(bad.value, bad.row, bad.column, index) from None
    except (ValueError, PrecisionError) as error:
        raise type(error)(Message(f"{member_name(index)}: ", str(error))) from error
