"""The settings of a fit, checked once."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpupca.backends.base import Array
from gpupca.engine.arrays import host_floats
from gpupca.sources import foreign
from gpupca.sources.dtypes import default_tol

SOLVERS = {name: name for name in ("auto", "covariance_eigh", "gram", "full", "krylov")}
SOLVERS |= {"randomized": "krylov", "arpack": "krylov"}
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_FLAGS = (bool, np.bool_)


@dataclass(frozen=True, eq=False)
class Options:
    n_components: Any = None  # a count, a fraction, "mle" or None
    center: bool = True
    scale: bool | Array = False
    whiten: bool | str = False
    whiten_epsilon: float = 0.0
    missing: str = "raise"
    solver: str = "auto"
    tol: float | None = None
    device: str = "auto"
    memory: Any = None  # bytes, or text such as "2GB"
    memory_share: float = 1.0  # of that, for a step whose caller holds the rest
    progress: bool = False
    threads: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        k, whiten, tol = self.n_components, self.whiten, self.tol
        if k is not None and not (isinstance(k, str) and k == "mle"):
            counts = isinstance(k, (int, Integral)) and not isinstance(k, _FLAGS) and int(k) >= 1
            _require(counts or (isinstance(k, Real) and 0 < float(k) < 1), "n_components", k,
                     'a count of 1 or more, a fraction between 0 and 1, "mle" or None')  # fmt: skip
        _require(isinstance(self.center, _FLAGS), "center", self.center, "True or False")
        _require(isinstance(whiten, _FLAGS) or whiten == "zca", "whiten", whiten, 'True, False or "zca"')
        _require(_within(self.whiten_epsilon, 0, math.inf), "whiten_epsilon", self.whiten_epsilon, "0 or more")
        _require(self.missing in ("raise", "drop", "mean"), "missing", self.missing, '"raise", "drop" or "mean"')
        _require(self.solver in tuple(SOLVERS), "svd_solver", self.solver, f"one of {', '.join(SOLVERS)}")
        _require(tol is None or _within(tol, 0, 1), "tol", tol, "None, or a number from 0 up to 1")
        _require(self.threads is None or self.threads >= 1, "threads", self.threads, "1 or more")
        vars(self).update(
            center=bool(self.center),
            whiten=whiten if isinstance(whiten, str) else bool(whiten),
            scale=bool(self.scale) if isinstance(self.scale, _FLAGS) else _divisors(self.scale),
            solver=SOLVERS[self.solver],
            memory=None if self.memory is None else parse_bytes(self.memory),
        )

    @property
    def share(self) -> float | None:
        k = self.n_components
        return None if k is None or isinstance(k, (int, str, Integral)) else float(k)

    def tolerance(self, dtype: np.dtype[Any]) -> float:
        return self.tol or default_tol(dtype)


def _within(value: Any, low: float, high: float) -> bool:
    return isinstance(value, (float, Real)) and low <= float(value) < high


def _require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")


def _divisors(scale: Any) -> Array:
    _require(np.ndim(foreign.to_host(scale)) == 1, "scale", scale, "True, False or one divisor per feature")
    divisors = host_floats(scale).copy()
    bad = np.flatnonzero(~((divisors > 0) & (divisors < np.inf)))
    if len(bad):
        raise ValueError(f"scale[{bad[0]}] is {divisors[bad[0]]}, but a divisor must be positive and finite.")
    return divisors


def parse_bytes(size: Any) -> int:
    amount = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = " kmgt".index((match[2] or " ").lower())
        amount = float(match[1]) * (1024 if match[3] else 1000) ** power
    _require(_within(amount, 1, math.inf), "memory", size, 'a number of bytes, or a size such as "2GB" or "512MiB"')
    return int(amount)


def format_bytes(count: float) -> str:
    """Rounded up, so that a size which a message asks for is enough."""
    power = min(int(math.log(max(count, 1), 1000)), 4)
    return f"{math.ceil(count / 1000**power * 10) / 10:g}{['', 'K', 'M', 'G', 'T'][power]}B"
