"""What every solver is asked, and what it answers."""

from dataclasses import dataclass

import numpy as np

from gpupca.backends.base import Array
from gpupca.model.rules import count_for_share


@dataclass(frozen=True)
class Wanted:
    count: int  # the most pairs to return
    share: float | None  # stop at this share of the total variance
    tol: float

    def among(self, eigenvalues: Array, total: float) -> int:
        """How many pairs to return, given the leading eigenvalues. May exceed their number."""
        if self.share is None:
            return self.count
        return min(self.count, int(count_for_share(eigenvalues, total, self.share)))


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Leading singular pairs. Any that are missing from those wanted are null."""

    values: Array  # falling, on the host
    vectors: Array  # right singular vectors as columns, on the device
    errors: Array  # estimates, in the terms of the promise, on the host
    rest: Array  # the 1-, 2- and 3-norm of the squared singular values that are left out
    tail: Array | None = None  # those squares themselves, falling, on the host, if the solver found them

    def first(self, count: int) -> "Spectrum":
        """Of a spectrum that leaves none out."""
        tail = self.values[count:] ** 2
        return Spectrum(self.values[:count], self.vectors[:, :count], self.errors[:count], power_norms(tail), tail)


def power_norms(values: Array, weights: Array = 1.0) -> Array:
    """The weighted 1-, 2- and 3-norm. Unlike the power sums, they cannot overflow."""
    top = values.max(initial=0.0)
    if not top > 0:
        return np.zeros(3)
    powers = np.arange(1, 4)
    return top * (weights * (values / top) ** powers[:, None]).sum(axis=1) ** (1 / powers)
