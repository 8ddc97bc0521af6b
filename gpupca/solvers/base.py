"""What every solver is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpupca._types import Array, HostArray
from gpupca.backends.protocol import Precision
from gpupca.model.conventions import power_norms
from gpupca.options import Problem
from gpupca.preprocess.moments import Moments
from gpupca.preprocess.operator import CenteredOperator


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The leading k singular pairs of A. If k is below the number asked for, the others are null."""

    values: HostArray  # (k,), descending
    vectors: Array  # (dim, k), right singular vectors, on the device
    errors: HostArray  # (k,), estimated, in the terms of the accuracy promise
    tail_norms: HostArray  # the 1-, 2- and 3-norm of the squared singular values that are left out
    tail: HostArray | None = None  # those squares themselves, descending, if the solver found them

    def truncated(self, k: int) -> "Spectrum":
        """The first k pairs of a complete spectrum."""
        tail = self.values[k:] ** 2
        first = {"values": self.values[:k], "vectors": self.vectors[:, :k], "errors": self.errors[:k]}
        return replace(self, **first, tail_norms=power_norms(tail), tail=tail)


# A solver's first pass finds the columns' moments too.
Solver = Callable[[CenteredOperator, Problem, Precision], tuple[Spectrum, Moments]]
