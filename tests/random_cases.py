"""Random fits over route, source, dtype, options, block size, offset and conditioning.

`python -m tests.random_cases 10000` runs that many and prints any that break the promise. `--help` gives its options.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp

from gpupca import PCA, BudgetError, PrecisionError
from gpupca.backends import devices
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


def one_hot(X, random):
    """Groups of columns, in each of which a row has a single 1."""
    groups = np.array_split(X, max(X.shape[1] // random.integers(2, 12), 1), axis=1)
    return np.hstack([np.arange(group.shape[1]) == group.argmax(axis=1)[:, None] for group in groups]) * 1.0


def constant_stretches(X, random):
    """As from a sensor that holds its last value: some runs of rows repeat their first, in some or all columns."""
    X, held = X.copy(), random.random(X.shape[1]) < random.choice([0.3, 1])
    for start in random.integers(0, len(X), random.integers(1, 5)):
        X[start : start + random.integers(len(X)), held] = X[start, held]
    return X


NOT_GAUSSIAN = {
    "sorted": lambda X, r: X[np.argsort(X[:, 0])] if r.random() < 0.5 else np.sort(X, axis=0),
    "trending": lambda X, r: X + np.linspace(0, r.choice([1, 30, 1e3]), len(X))[:, None] * r.normal(size=X.shape[1]),
    "quantised": lambda X, r: np.rint(X / X.std() * r.choice([0.5, 2, 50])) / r.choice([1, 10, 255]),
    "one-hot": one_hot,
    "constant stretches": constant_stretches,
    "heavy tails": lambda X, r: X * r.standard_t(r.choice([1, 2, 4]), (len(X), r.choice([1, X.shape[1]]))),
    "gaps in constant columns": lambda X, r: np.where(r.random(X.shape[1]) < 0.4, r.normal(size=X.shape[1]), X),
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
        X, step = self.with_gaps(), self.chunk
        data = sp.coo_array(X).asformat(self.source) if self.source in ("csr", "csc") else X
        if self.seed % 2:  # Host data seldom reaches tensor cores.
            data = devices.choose(device, None, False).asarray(data)
        if self.source == "stream":
            data = iter([data[start : start + step] for start in range(0, len(X), step)])
        pca = PCA(device=device, **self.parameters).fit(data, None, self.weights)
        preparation = {"center": pca.center, "scale": pca.scale, "weights": self.weights}
        return promise_used(pca.components_, pca.explained_variance_, self.X, **preparation)

    def with_gaps(self):
        """Only in constant columns, and never in the first row, so that their means fill them to `X` again."""
        if self.parameters["missing"] == "raise":
            return self.X
        gaps = (np.random.default_rng(self.seed).random(self.X.shape) < 0.2) & (self.X[0] == self.X).all(axis=0)
        gaps[0] = False
        return np.where(gaps, np.nan, self.X)


def random_case(seed, troubles=TROUBLES | NOT_GAUSSIAN, long=False):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    ranges = pick([(2, 30), (1, 30)], [(100, 3000), (1, 60)], [(2, 60), (100, 2000)], [(100, 250), (100, 250)])
    if random.random() < 0.15:
        ranges = [(5000, 40_000), (1, 24)]
    n, d = (int(random.integers(*bounds)) for bounds in ([(10**6, 4 * 10**6), (2, 12)] if long else ranges))
    rank = max(min(n - 1, d) // pick(1, 1, 3, 20), 1)
    steep = np.logspace(0, -pick(0.3, 1, 2, 3, 4, 6, 10, 14), rank)
    deviations = pick(steep, np.arange(1, rank + 1) ** -0.5, np.ones(rank), np.repeat([3, 2, 1], rank // 3 + 1)[:rank])
    trouble = pick(*troubles)
    has_gaps = trouble.startswith("gaps")
    dtype = pick("f4", "f4", "f4", "f8", "f8", "f2", *([] if has_gaps else ["u1", "i2", "i8"]))
    X = troubles[trouble](known(n, deviations, d, seed), random)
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
        "missing": "mean" if has_gaps else "raise",
    }
    source = pick("array", "array", "stream", *(["csr", "csc"] if dtype != "f2" else []))
    return Case(seed, trouble, source, parameters, X, weights, int(random.integers(n // 1000 + 1, n + 1)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Hold random fits to the accuracy promise.")
    parser.add_argument("seeds", type=int, nargs="+", help="a count, or a start and a stop")
    parser.add_argument("--not-gaussian", action="store_true", help="only sorted, quantised, one-hot data and the like")
    parser.add_argument("--long", action="store_true", help="millions of rows, where float32 sums fail")
    parser.add_argument("--device", default="auto")
    given, outcomes = parser.parse_args(), Counter()
    for seed in range(*given.seeds):
        case = random_case(seed, NOT_GAUSSIAN if given.not_gaussian else TROUBLES | NOT_GAUSSIAN, given.long)
        try:
            outcome = "kept" if case.promise_used(given.device) <= 1 else "BROKEN"
        except (BudgetError, PrecisionError) as error:
            outcome = type(error).__name__
        outcomes[outcome] += 1
        if outcome not in ("kept", "BudgetError"):
            print(outcome, case, case.X.shape, case.X.dtype, flush=True)
    print(dict(outcomes))
    sys.exit(outcomes["BROKEN"] > 0)
