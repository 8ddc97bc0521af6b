"""Fit a small, tall, well-conditioned array at once, where planning and estimating would cost more than solving."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from gpupca._types import F64, HostArray, fits_float32, storage_eps
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import FLOAT64
from gpupca.fit.accuracy import Components, make_model
from gpupca.model import Model, Report, conventions
from gpupca.options import Options, SampleSize
from gpupca.preprocess.moments import SAFE_SQUARES, Moments

MAX_FEATURES = 64
MAX_VALUES = 2**19  # and a quarter as many where float32 would do, since the general way then uses that
BYTES_PER_VALUE = 32  # of working memory, at most
_WORST_ERROR = 2.0**-45  # of float64 products and their eigenvalues, over the trace


def fit_small(X: HostArray, options: Options, names: Sequence[str] | None) -> Model | None:
    """None leaves the array to the general way: it is not small, or holds a bad value, or a component is in doubt."""
    started = perf_counter()
    if not _suits(X, options):
        return None
    n, d = X.shape
    problem = options.problem(X.dtype, SampleSize(n, n, d))
    with np.errstate(all="ignore"):
        shift = np.ones(n) @ X / n
        block, sums = CPU.shift_and_sum(X, shift, F64)
        matrix = CPU.syrk(block, FLOAT64)
        moments = Moments(problem.preprocessing, n, shift, sums, matrix.diagonal().copy())
        if not (moments.squares.min() > 1 / SAFE_SQUARES and moments.squares.max() < SAFE_SQUARES):
            return None
        matrix -= sums[:, None] * (sums / n)
        total = float(moments.finish_scatter(CPU, matrix).trace())
        values, vectors = CPU.eigh(matrix, d)
        k = min(problem.n_wanted(values, total), d)

        # Far above the rounding of the stored values, no component is null, and none depends on their last digits.
        uncentred_total = total + n * float(moments.scaled(shift) @ moments.scaled(shift))
        stored_error = max(4 * storage_eps(X.dtype), storage_eps(F64) / problem.tol) ** 2 * uncentred_total
        is_clear = values[k - 1] > max(_WORST_ERROR * total / problem.tol, stored_error, 1 / SAFE_SQUARES)
        if not (is_clear and abs((vectors * values) @ vectors.T - matrix).max() <= _WORST_ERROR * values[0]):
            return None

    components = vectors[:, :k].T.copy()
    components *= conventions.signs(np, components)
    variances = values / moments.dof
    tail = abs(variances[k:])
    error = float(_WORST_ERROR * total / values[k - 1])
    found = Components(components, np.sqrt(variances[:k]), np.ones(k, bool), conventions.power_norms(tail), tail, error)
    report = Report("covariance_eigh", CPU.name, FLOAT64.name, 1, error, perf_counter() - started)
    return make_model(found, moments, problem, options, names, report)


def _suits(X: HostArray, options: Options) -> bool:
    n, d = X.shape
    most = min(MAX_VALUES // (4 if fits_float32(X.dtype) else 1), (options.memory or np.inf) / BYTES_PER_VALUE)
    is_small = d < n and X.size <= most and X.dtype.kind in "fiub" and X.itemsize <= 8
    is_plain = options.solver == "auto" and not options.progress
    return is_small and is_plain and devices.choose(options.device, None, False) is CPU
