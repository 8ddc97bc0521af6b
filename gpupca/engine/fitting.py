"""Fit any input."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.backends import jobs
from gpupca.backends.cpu import CPU
from gpupca.engine.arrays import is_iterator
from gpupca.engine.files import scanned
from gpupca.engine.inputs import bare, open_matrix, row_weights
from gpupca.engine.kernels import Scores
from gpupca.engine.ladder import check_fraction, fit_source
from gpupca.engine.mapping import apply, transform
from gpupca.engine.options import Options, format_bytes
from gpupca.engine.planning import Plan, make_plan
from gpupca.engine.request import Size, request_for
from gpupca.engine.small import BYTES_PER_VALUE, fit_at_once
from gpupca.engine.streams import Accumulator
from gpupca.errors import BudgetError
from gpupca.model import Model
from gpupca.model.selection import reduced
from gpupca.solvers.plan import Layout
from gpupca.sources import foreign
from gpupca.sources.array import ArraySource
from gpupca.sources.base import Source, Stream
from gpupca.sources.cached import Cached


def fit(data: Any, options: Options, weights: Any = None) -> Model:
    matrix = open_matrix(scanned(data, options))
    return _fit_small(matrix, options, weights) or _fit_large(data, matrix, options, weights)


def _fit_small(matrix: Source | Stream, options: Options, weights: Any) -> Model | None:
    model = fit_at_once(bare(matrix), options) if weights is None else None
    if model and matrix.feature_names is not None:
        model = replace(model, feature_names=tuple(matrix.feature_names))
    return model and _chosen(model, options)


def _fit_large(data: Any, matrix: Source | Stream, options: Options, weights: Any) -> Model:
    with jobs.job(foreign.card(data) is not None):
        if isinstance(matrix, Stream):
            return solve(Accumulator(options).add(matrix, weights))
        return _chosen(fit_source(matrix, options, row_weights(weights, matrix.shape[0])), options)


def solve(rows: Accumulator, kept: Cached | None = None) -> Model:
    return _chosen(rows.model(kept), rows.options)


def _chosen(model: Model, options: Options) -> Model:
    """For "mle" the solvers return every component."""
    return reduced(model, "mle") if options.n_components == "mle" else model


def fit_transform(data: Any, options: Options, weights: Any = None, out: Any = None) -> tuple[Model, Any]:
    if is_iterator(data):
        return add_transform(Accumulator(options), data, weights, out)[1:]
    data = scanned(data, options)
    matrix = open_matrix(data)
    if model := _fit_small(matrix, options, weights):
        return model, transform(model, data, options, out)
    with jobs.job(foreign.card(data) is not None):
        matrix = Cached(matrix) if isinstance(matrix, Source) else matrix
        model = _fit_large(data, matrix, options, weights)
        return model, _scores(model, data, matrix, options, out)


def add_transform(rows: Accumulator, data: Any, weights: Any, out: Any = None) -> tuple[Accumulator, Model, Any]:
    """`fit_transform` through an empty accumulator."""
    with jobs.job(foreign.card(data) is not None):
        if is_iterator(data):  # It can be read only once, so its rows are kept.
            rows = replace(rows, keeps_rows=True).add(data, weights)
            kept = Cached(rows.source()[0])
            model = solve(rows, kept)
            scores = _scores(model, kept.source, kept, rows.options, out)
            return rows, model, CPU.to_host(scores) if out is None else scores
        data = scanned(data, rows.options)
        matrix = open_matrix(data)
        matrix = Cached(matrix) if isinstance(matrix, Source) else matrix
        rows = rows.add(matrix, weights)
        model = solve(rows)
        return rows, model, _scores(model, data, matrix, rows.options, out)


def _scores(model: Model, data: Any, matrix: Source | Stream, options: Options, out: Any) -> Any:
    """From the blocks that the fit left on a card, if it did."""
    if not (isinstance(matrix, Cached) and matrix.is_complete):
        return transform(model, data, options, out)
    share = 1 - Layout.of(matrix).card_bytes / (options.memory or math.inf)
    try:
        return apply(Scores, model, data, replace(options, memory_share=share), out, matrix)
    except BudgetError:  # The blocks leave too little room.
        matrix.release()
        return transform(model, data, options, out)
    finally:
        matrix.release()


def plan(source: Source, options: Options) -> str:
    """What `fit` would do first, and the memory it would take."""
    if model := _fit_small(source, options, None):
        memory = format_bytes(BYTES_PER_VALUE * math.prod(source.shape))
        return f"{model.report.solver} on cpu in {model.report.precision}: 1 pass; peak working memory {memory}"
    planned = _plan(source, options)
    check_fraction(source, options, planned)
    return str(planned)


def plan_stream(shape: tuple[int, int], dtype: np.dtype[Any], options: Options) -> str:
    """The same for rows that come once, in order."""
    outline = np.broadcast_to(np.zeros((), dtype), shape)  # It takes no memory.
    source, rows = ArraySource(outline), Accumulator(replace(options, progress=False)).add(outline[:1])
    if rows.keeps_rows:
        return f"gather the rows, in memory or in a temporary file; then {_plan(source, options)}"
    if shape[0] < rows.batch_rows(source):
        return str(_plan(source, options))
    options = replace(options, solver="covariance_eigh" if options.solver == "auto" else options.solver)
    return str(_plan(source, options)._replace(surveys=(0, 0)))  # Each batch is surveyed while it is in hand.


def _plan(source: Source, options: Options) -> Plan:
    return make_plan(source, options, request_for(options, source.dtype, Size.of(source.shape, None)).wanted)
