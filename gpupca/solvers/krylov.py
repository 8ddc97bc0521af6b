"""Find a few leading pairs by repeated passes, for data that is sparse or large both ways."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpupca.backends.base import FLOAT64, Rung
from gpupca.model.rules import FLOOR, null_level
from gpupca.solvers import lanczos
from gpupca.solvers.spectrum import Spectrum, Wanted
from gpupca.views.base import View

_TINY = 2**18  # values in a matrix whose passes cost so little that every digit comes free


def solve(view: View, rung: Rung, wanted: Wanted, limits: lanczos.Limits) -> Spectrum:
    if view.length * view.order < _TINY:
        wanted = replace(wanted, tol=0.0)
    return lanczos.leading(view.backend, _operator(view, rung), wanted, limits)


def solve_in_stages(view: View, wanted: Wanted, limits: lanczos.Limits) -> Spectrum:
    """For a spectrum too steep for squared arithmetic, or a rank below k.

    The rounding in A.T @ (A @ v) is in proportion to A @ v. So once the strong pairs are known to the last digit
    and kept out of the basis, the weak ones are found as accurately as QR would find them.
    """
    xp, operator = view.backend.xp, _operator(view, FLOAT64)
    values, errors, locked = np.zeros(0), np.zeros(0), xp.zeros((0, view.order))
    while len(values) < wanted.among(values**2, operator.trace):
        top, found = values.max(initial=0.0), (values**2).sum()
        null = max(FLOOR * top, _rounding_level(view))
        share = wanted.share and (wanted.share * operator.trace - found) / (operator.trace - found)
        stage = lanczos.leading(
            view.backend,
            operator._replace(trace=operator.trace - found),
            Wanted(wanted.count - len(values), share, wanted.tol),
            limits._replace(capacity=limits.capacity - len(values)),
            lanczos.Stage(locked, top, null),
        )
        values, errors = np.append(values, stage.values), np.append(errors, stage.errors)
        locked = xp.concatenate([locked, stage.vectors.T])
        if stage.values[0] <= null:
            break
    return Spectrum(values, locked.T, errors, stage.rest)


def _operator(view: View, rung: Rung) -> lanczos.Operator:
    view.measure(rung.dtype)
    apply = partial(view.apply, dtype=rung.dtype)
    # A sparse product adds all its terms in one float32 sum, where values that repeat round one way.
    measured = rung != FLOAT64 and view.reader.source.nonzeros is not None
    finer = partial(view.apply, dtype=FLOAT64.dtype) if measured else None
    return lanczos.Operator(apply, view.order, view.moments.energy.sum(), view.norm, rung.dtype, finer)


def _rounding_level(view: View) -> float:
    """The null level of a typical direction, as a singular value."""
    moments = view.moments
    typical = np.sqrt(np.mean(moments.magnitude**2))
    level = null_level(np, np.zeros(1), typical, moments.recipe.dtype, moments.count, len(moments.sums))
    return float(level[0] * moments.freedom**0.5 / 2)
