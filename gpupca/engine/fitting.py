"""Fit any input."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpupca.engine.inputs import bare, open_matrix, row_weights
from gpupca.engine.ladder import fit_source
from gpupca.engine.mapping import transform
from gpupca.engine.options import Options
from gpupca.engine.planning import make_plan
from gpupca.engine.request import Size, request_for
from gpupca.engine.small import fit_at_once
from gpupca.engine.streams import Accumulator
from gpupca.model import Model
from gpupca.model.selection import reduced
from gpupca.sources.base import Source, Stream


def fit(data: Any, options: Options, weights: Any = None) -> Model:
    matrix = open_matrix(data)
    if weights is None and (small := fit_at_once(bare(matrix), options)):
        names = matrix.feature_names
        return _chosen(small if names is None else replace(small, feature_names=tuple(names)), options)
    if isinstance(matrix, Stream):
        return solve(Accumulator(options).add(matrix, weights))
    return _chosen(fit_source(matrix, options, row_weights(weights, matrix.shape[0])), options)


def solve(rows: Accumulator) -> Model:
    return _chosen(rows.model(), rows.options)


def _chosen(model: Model, options: Options) -> Model:
    """For "mle" the solvers return every component."""
    return reduced(model, "mle") if options.n_components == "mle" else model


def fit_transform(data: Any, options: Options, weights: Any = None, out: Any = None) -> tuple[Model, Any]:
    if isinstance(data, Iterator):  # It can be read only once, so its rows are kept.
        rows = Accumulator(options, keeps_rows=True).add(data, weights)
        model, data = solve(rows), rows.source()[0]
    else:
        model = fit(data, options, weights)
    return model, transform(model, data, options, out)


def plan(source: Source, options: Options) -> str:
    """What `fit` would do first, and the memory it would take."""
    wanted = request_for(options, source.dtype, Size.of(source.shape, None)).wanted
    return str(make_plan(source, options, wanted))
