"""Random fits over route, source, dtype, options, block size, offset and conditioning.

`python -m tests.random_cases 10000` runs that many and prints any that break the promise.
"""

import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp

from gpupca import PCA, BudgetError, PrecisionError
from tests.truth import known, promise_used

TROUBLES = {
    "none": lambda X, r: X,
    "column scales": lambda X, r: X * 10 ** r.uniform(-3, 3, X.shape[1]),
    "copied columns": lambda X, r: X[:, r.integers(0, max(X.shape[1] // 8, 1), X.shape[1])],
    "repeated rows": lambda X, r: X[np.sort(r.integers(0, max(len(X) // 20, 2), len(X)))],
    "two values": lambda X, r: np.where(X > 0, 0.7, 0.1),
    "constant columns": lambda X, r: np.where(r.random(X.shape[1]) < 0.3, r.choice([0, 3.3]), X),
    "outlier": lambda X, r: X * np.where(np.arange(len(X)) == r.integers(len(X)), 1e4, 1)[:, None],
    "drift": lambda X, r: X + (np.arange(len(X)) < len(X) // 3)[:, None] * r.choice([10, 1e5]),
    "mostly zero": lambda X, r: X * (r.random(X.shape) < 0.1),
}


@dataclass
class Case:
    seed: int
    trouble: str
    source: str
    parameters: dict
    X: np.ndarray = field(repr=False)
    weights: np.ndarray | None = field(repr=False)
    chunk: int

    def promise_used(self, device):
        X, step = self.X, self.chunk
        stream = (X[start : start + step] for start in range(0, len(X), step))
        data = sp.coo_array(X).asformat(self.source) if self.source in ("csr", "csc") else X
        pca = PCA(device=device, **self.parameters).fit(stream if self.source == "stream" else data, None, self.weights)
        preparation = {"center": pca.center, "scale": pca.scale, "weights": self.weights}
        return promise_used(pca.components_, pca.explained_variance_, X, **preparation)


def random_case(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    ranges = pick([(2, 30), (1, 30)], [(100, 3000), (1, 60)], [(2, 60), (100, 2000)], [(100, 250), (100, 250)])
    n, d = (int(random.integers(*bounds)) for bounds in ranges)
    rank = max(min(n - 1, d) // pick(1, 1, 3, 20), 1)
    steep = np.logspace(0, -pick(0.3, 1, 2, 3, 4, 6, 10, 14), rank)
    deviations = pick(steep, np.arange(1, rank + 1) ** -0.5, np.ones(rank), np.repeat([3, 2, 1], rank // 3 + 1)[:rank])
    trouble, dtype = pick("none", *TROUBLES), pick("f4", "f4", "f4", "f8", "f8", "f2", "u1", "i2", "i8")
    X = TROUBLES[trouble](known(n, deviations, d, seed), random)
    if dtype in ("f4", "f8"):
        means = pick(0, 0, 1, 100, 1e4) * random.standard_normal(d) * (random.random(d) < pick(1, 0.1))
        X = (X + means) * pick(1, 1, 1, 1e-9, 1e17, 1e-25)
    else:
        X = (X - X.min()) / (np.ptp(X) or 1) * {"f2": 100, "u1": 255, "i2": 3e4, "i8": 1e9}[dtype]
    X = X.astype(dtype, order=pick("C", "F"))

    weights = pick(None, None, None, random.integers(0, 4, n) + (np.arange(n) < 2.0))
    most = min(n, d, n if weights is None else int(weights.sum()))
    # Whether a column that varies only in its last digit counts as constant is the solver's to decide.
    exact = X.astype(float)[slice(None) if weights is None else weights > 0]
    borderline = (np.ptp(exact, axis=0) > 0) & (exact.std(axis=0) < 5e-7 * abs(exact).max(axis=0))
    sides = ["covariance_eigh"] * (d < 500) + ["gram"] * (n < 500)
    parameters = {
        "n_components": pick(None, 1, int(random.integers(1, most + 1)), min(5, most), 0.9),
        "center": pick(True, True, True, False),
        "scale": pick(False, False, False, True) and not borderline.any(),
        "svd_solver": pick("auto", "auto", "full", "krylov", *sides),
        "memory": pick(None, None, "20MB", "4MB"),
    }
    source = pick("array", "array", "stream", *(["csr", "csc"] if dtype != "f2" else []))
    return Case(seed, trouble, source, parameters, X, weights, int(random.integers(1, n + 1)))


if __name__ == "__main__":
    outcomes = Counter()
    for case in map(random_case, range(*map(int, sys.argv[1:]))):
        try:
            outcome = "kept" if case.promise_used("auto") <= 1 else "BROKEN"
        except (BudgetError, PrecisionError) as error:
            outcome = type(error).__name__
        outcomes[outcome] += 1
        if outcome not in ("kept", "BudgetError"):
            print(outcome, case, case.X.shape, case.X.dtype, flush=True)
    print(dict(outcomes))
    sys.exit(outcomes["BROKEN"] > 0)
