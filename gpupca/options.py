"""The settings of a job, checked once, and the problem that they pose for a given matrix."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from gpupca._types import DType, HostArray, Missing, SolverName, Whiten, default_tol, fits_float32
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import Backend
from gpupca.errors import BudgetError, Hint, Message
from gpupca.inputs.arrays import host_floats
from gpupca.model.conventions import n_components_for_ratio
from gpupca.model.output import ALWAYS_ROOM, require_room
from gpupca.preprocess.steps import Preprocessing
from gpupca.sources import tensors

SOLVERS = {name: name for name in ("auto", *get_args(SolverName))} | {"randomized": "krylov", "arpack": "krylov"}
AMPLE = 2**27  # bytes that a job may take without asking what is free
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
WEIGHT_SLACK = 1 + 1e-12  # Weights that should add up to a whole number may fall just short.
_FLAGS = (bool, np.bool_)


class SampleSize(NamedTuple):
    n_rows: int  # that have any weight
    n_samples: float  # the total weight
    n_features: int
    evenness: float = 1.0  # of those rows' weights: the square of their mean over the mean of their squares

    @classmethod
    def of(cls, shape: tuple[int, int], weights: HostArray | None) -> "SampleSize":
        if weights is None:
            return cls(shape[0], shape[0], shape[1])
        n_rows = int(np.count_nonzero(weights))
        total = float(weights.sum())
        if not total:
            return cls(n_rows, total, shape[1])
        squares = float(np.einsum("i,,i,->", weights, 1 / total, weights, 1 / total))  # with no copy, and no overflow
        return cls(n_rows, total, shape[1], 1 / (n_rows * squares))

    def merge(self, other: "SampleSize") -> "SampleSize":
        n_rows = self.n_rows + other.n_rows
        total = self.n_samples + other.n_samples
        squares = sum((part.n_samples / total) ** 2 / (part.n_rows * part.evenness) for part in (self, other))
        return SampleSize(n_rows, total, self.n_features, 1 / (n_rows * squares))


@dataclass(frozen=True, eq=False)
class Problem:
    preprocessing: Preprocessing
    size: SampleSize
    n_components: int | None  # in the model; None when `variance_ratio` chooses it
    n_pairs: int  # the most that a solver need find: any later component has zero variance
    variance_ratio: float | None
    tol: float

    @property
    def max_rank(self) -> int:
        return max(min(self.size.n_rows - self.preprocessing.center, self.size.n_features), 1)

    def n_wanted(self, eigenvalues: HostArray, total: float) -> int:
        """How many pairs to return, given the leading eigenvalues. One more than those, if they fall short."""
        if self.variance_ratio is None:
            return self.n_pairs
        return min(self.n_pairs, int(n_components_for_ratio(eigenvalues, total, self.variance_ratio)))


@dataclass(frozen=True, eq=False)
class Options:
    n_components: Any = None  # a count, a fraction, "mle" or None
    center: bool = True
    scale: bool | HostArray = False
    whiten: Whiten = False
    whiten_epsilon: float = 0.0
    missing: Missing = "raise"
    solver: SolverName | Literal["auto"] = "auto"
    tol: float | None = None
    device: str = "auto"
    memory: Any = None  # bytes, or text such as "2GB"
    memory_fraction: float = 1.0  # of that, for a step whose caller holds the rest
    progress: bool = False
    threads: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        kinds_of_k = 'a count of 1 or more, a fraction between 0 and 1, "mle" or None'
        _require(_is_n_components(self.n_components), "n_components", self.n_components, kinds_of_k)
        _require(isinstance(self.center, _FLAGS), "center", self.center, "True or False")
        _require(isinstance(self.whiten, _FLAGS) or self.whiten == "zca", "whiten", self.whiten, 'True, False or "zca"')
        _require(_within(self.whiten_epsilon, 0, math.inf), "whiten_epsilon", self.whiten_epsilon, "0 or more")
        _require(self.missing in get_args(Missing), "missing", self.missing, '"raise", "drop" or "mean"')
        _require(self.solver in tuple(SOLVERS), "svd_solver", self.solver, f"one of {', '.join(SOLVERS)}")
        _require(self.tol is None or _within(self.tol, 0, 1), "tol", self.tol, "None, or a number from 0 up to 1")
        _require(self.threads is None or self.threads >= 1, "threads", self.threads, "1 or more")
        vars(self).update(
            center=bool(self.center),
            whiten=self.whiten if isinstance(self.whiten, str) else bool(self.whiten),
            scale=bool(self.scale) if isinstance(self.scale, _FLAGS) else _divisors(self.scale),
            solver=SOLVERS[self.solver],
            memory=None if self.memory is None else parse_bytes(self.memory),
        )

    @property
    def variance_ratio(self) -> float | None:
        k = self.n_components
        return None if k is None or isinstance(k, (int, str, Integral)) else float(k)

    def tolerance(self, dtype: DType) -> float:
        return self.tol or default_tol(dtype)

    def preprocessing(self, dtype: DType, n_features: int) -> Preprocessing:
        if not isinstance(self.scale, bool) and len(self.scale) != n_features:
            raise ValueError(
                f"scale has {len(self.scale)} divisors, but the input has {n_features} features. Give one each."
            )
        return Preprocessing(dtype, self.missing, self.center, self.scale)

    def problem(self, dtype: DType, size: SampleSize, weighted: bool = False) -> Problem:
        """Raises if a matrix of this size cannot give what is asked."""
        n = int(size.n_samples * WEIGHT_SLACK)
        d = size.n_features
        if n < 2:
            raise self._too_few_samples(size.n_samples, n, weighted)
        asked = self.n_components
        if asked == "mle" and n < d:
            raise ValueError(
                Message(
                    Hint("n_components", "mle", "n_components='mle'"),
                    " is only supported if n_samples >= n_features. Give a count or a fraction.",
                )
            )
        k = None if self.variance_ratio else min(n, d) if asked is None or asked == "mle" else int(asked)
        if k is not None and k > min(n, d):
            raise ValueError(
                Message(
                    Hint("n_components", asked),
                    f" must be between 1 and min(n_samples, n_features)={min(n, d)}: the input has "
                    f"n_samples={n} and n_features={d}. Ask for {min(n, d)} or fewer.",
                )
            )
        if 8 * (k or 1) * d > ALWAYS_ROOM:
            require_room((k or 1, d), 4 if fits_float32(dtype) else 8, "Ask for fewer components.")
        max_rank = max(min(size.n_rows - self.center, d), 1)
        n_pairs = min(k or max_rank, max_rank)
        return Problem(self.preprocessing(dtype, d), size, k, n_pairs, self.variance_ratio, self.tolerance(dtype))

    def _too_few_samples(self, total_weight: float, n: int, weighted: bool) -> ValueError:
        if weighted:
            return ValueError(
                f"sample_weight adds up to {total_weight:.6g}, but weights count rows, and a variance needs 2. They "
                "must not be all zero; rescale them to add up to the number of rows: w * len(w) / w.sum()."
            )
        rows = "complete sample(s)" if self.missing == "drop" else "sample(s)"
        return ValueError(
            Message(
                f"The input has {n} {rows} (n_samples={n}), but a variance needs at least 2. "
                "Samples are rows: add some, or ",
                Hint("transpose", True, "transpose the input"),
                ".",
            )
        )

    def budget(self, backend: Backend = CPU, needed: float = math.inf) -> float:
        """Bytes of working memory. A job that needs little does not depend on what is free."""
        if self.memory is not None:
            return self.memory * self.memory_fraction
        if needed <= AMPLE:
            return AMPLE
        return CPU.free_memory() // 2 if backend is CPU else backend.free_memory() * 4 // 5

    def over_budget(self, needed: float, budget: float, other_way: str = "") -> BudgetError:
        if self.memory:
            needed /= self.memory_fraction
        limit = f"{format_bytes(budget)} can be spared"
        if self.memory:
            allowed = format_bytes(self.memory)
            limit = Message(Hint("memory", allowed, f"memory={allowed}"), " is allowed")
        hint = Message(". Allow more with ", Hint("memory", format_bytes(needed)), other_way, ".")
        return BudgetError(Message(f"This job needs {format_bytes(needed)} of working memory, but only ", limit, hint))


def _is_n_components(k: Any) -> bool:
    if k is None or isinstance(k, str):
        return k is None or k == "mle"
    if isinstance(k, (int, Integral)):
        return not isinstance(k, _FLAGS) and int(k) >= 1
    return isinstance(k, Real) and 0 < float(k) < 1


def _within(value: Any, low: float, high: float) -> bool:
    return isinstance(value, (float, Real)) and low <= float(value) < high


def _require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ValueError(Message(Hint(name, in_python=name), f" must be {wanted}, not {value!r}."))


def _divisors(scale: Any) -> HostArray:
    _require(np.ndim(tensors.to_host(scale)) == 1, "scale", scale, "True, False or one divisor per feature")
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
