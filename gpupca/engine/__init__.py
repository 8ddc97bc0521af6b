"""Fit and transform: what every front end calls."""

from gpupca.engine.fitting import fit, fit_transform, plan, plan_stream
from gpupca.engine.mapping import in_order, inverse_transform, transform
from gpupca.engine.options import Options
from gpupca.engine.streams import Accumulator

__all__ = [
    "Accumulator",
    "Options",
    "fit",
    "fit_transform",
    "in_order",
    "inverse_transform",
    "plan",
    "plan_stream",
    "transform",
]
