"""Fit a small, tall, well-conditioned array at once, where planning and estimating would cost more than solving."""

from time import perf_counter

import numpy as np

from gpupca import backends
from gpupca.backends.base import FLOAT64, Array
from gpupca.backends.cpu import CPU
from gpupca.engine.options import Options
from gpupca.engine.request import Size, request_for
from gpupca.engine.verdict import Answer, make_model
from gpupca.model import Model, Report, rules
from gpupca.solvers.spectrum import power_norms
from gpupca.sources.dtypes import F64, is_narrow, rounding
from gpupca.views.moments import Moments

BYTES_PER_VALUE = 32  # of working memory, at most
_MOST_FEATURES = 64
_WORST_ERROR = 2.0**-45  # of float64 products and their eigenvalues, as a share of the trace


def fit_at_once(X: Array, options: Options) -> Model | None:
    """None leaves the array to the ladder: it is not small, or holds a bad value, or a component is in doubt."""
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype.kind not in "fiub" or options.solver != "auto":
        return None
    (n, d), started = X.shape, perf_counter()
    most = min(2**17 if is_narrow(X.dtype) else 2**19, (options.memory or np.inf) / BYTES_PER_VALUE)
    if not 0 < d < n or d > _MOST_FEATURES or X.size > most or X.itemsize > 8 or options.progress:
        return None
    if backends.choose(options.device, None, False) is not CPU:
        return None
    request = request_for(options, X.dtype, Size(n, n, d))
    with np.errstate(all="ignore"):
        shift = np.ones(n) @ X / n
        block, sums = CPU.shift_and_sum(X, shift, None, F64)
        matrix = CPU.cross(block, FLOAT64)
        moments = Moments(request.recipe, n, shift, sums, matrix.diagonal().copy())
        if not (moments.squares.min() > 1e-200 and moments.squares.max() < 1e200):
            return None
        matrix -= sums[:, None] * (sums / n)
        total = float(moments.finish_scatter(CPU, matrix).trace())
        values, vectors = CPU.eigh(matrix, d)
        count = min(request.wanted.among(values, total), d)
        size = total + n * float(moments.scaled(shift) @ moments.scaled(shift))
        tol, last = request.wanted.tol, values[count - 1]
        # Far above the rounding of the stored values, no component is null, and none depends on their last digits.
        stored = max(4 * rounding(X.dtype), rounding(F64) / tol) ** 2 * size
        if not last > max(_WORST_ERROR * total / tol, stored, 1e-200) or not _is_eigensystem(matrix, values, vectors):
            return None
    axes, variances = vectors[:, :count].T.copy(), values / moments.freedom
    axes *= rules.signs(np, axes)
    error = float(_WORST_ERROR * total / last)
    tail = abs(variances[count:])
    answer = Answer(
        axes, np.sqrt(variances[:count]), np.ones(count, bool), power_norms(tail), tail, request.size, error
    )
    report = Report("covariance_eigh", CPU.name, FLOAT64.name, 1, error, perf_counter() - started)
    return make_model(answer, moments, options, None, report)


def _is_eigensystem(matrix: Array, values: Array, vectors: Array) -> bool:
    return bool(abs((vectors * values) @ vectors.T - matrix).max() <= _WORST_ERROR * values[0])
