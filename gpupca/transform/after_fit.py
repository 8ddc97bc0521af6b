"""`fit_transform`: scores from the very rows of a fit, which are read or uploaded no more often than they must be."""

import math
from dataclasses import replace
from typing import Any

from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.errors import BudgetError
from gpupca.fit.incremental import IncrementalFit
from gpupca.fit.run import fit, fit_if_small
from gpupca.inputs.arrays import is_iterator
from gpupca.inputs.opening import open_matrix, scanned
from gpupca.model import Model
from gpupca.options import Options
from gpupca.sources.base import Source, Stream
from gpupca.sources.cached import Cached
from gpupca.transform.functions import Scores
from gpupca.transform.run import apply, transform


def fit_transform(data: Any, options: Options, weights: Any = None, out: Any = None) -> tuple[Model, Any]:
    if is_iterator(data):
        return add_transform(IncrementalFit(options), data, weights, out)[1:]
    data = scanned(data, options.budget)
    matrix = open_matrix(data)
    if weights is None and (model := fit_if_small(matrix, options)):
        return model, transform(model, data, options, out)
    with devices.Job(data):
        matrix = _cacheable(matrix)
        model = fit(matrix, options, weights)
        return model, _scores(model, data, matrix, options, out)


def add_transform(empty: IncrementalFit, data: Any, weights: Any, out: Any = None) -> tuple[IncrementalFit, Model, Any]:
    """The same through an incremental fit, which is returned too."""
    with devices.Job(data):
        if is_iterator(data):  # It can be read only once, so its rows are kept.
            state = replace(empty, keeps_rows=True).add(data, weights)
            kept = Cached(state.source()[0])
            model = state.model(kept)
            scores = _scores(model, kept.source, kept, state.options, out)
            return state, model, CPU.to_host(scores) if out is None else scores
        data = scanned(data, empty.options.budget)
        matrix = _cacheable(open_matrix(data))
        state = empty.add(matrix, weights)
        model = state.model()
        return state, model, _scores(model, data, matrix, state.options, out)


def _cacheable(matrix: Source | Stream) -> Source | Stream:
    return Cached(matrix) if isinstance(matrix, Source) else matrix


def _scores(model: Model, data: Any, matrix: Source | Stream, options: Options, out: Any) -> Any:
    """From the blocks that the fit left on a GPU, if it did."""
    if not isinstance(matrix, Cached):
        return transform(model, data, options, out)
    if matrix.is_complete:
        fraction = 1 - matrix.storage.gpu_bytes / (options.memory or math.inf)
        try:
            return apply(Scores, model, data, replace(options, memory_fraction=fraction), out, matrix)
        except BudgetError:
            pass  # The blocks leave too little room.
        finally:
            matrix.release()
    return apply(Scores, model, data, options, out, matrix.source)
