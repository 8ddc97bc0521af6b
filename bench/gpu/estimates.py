"""Compare the error estimate for tensor cores with their true error, on float32 data on a card. It times nothing.

The real data needs Fashion-MNIST and the folder that GPUPCA_TEST_DATA names.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import scipy.sparse

import gpupca
from bench import data
from bench.gpu import workloads
from gpupca.backends import cuda
from gpupca.backends.protocol import FLOAT64
from gpupca.fit import plan, run
from gpupca.fit.accuracy import check_accuracy

TOL = 1e-4


def real():
    """Each is a name, a matrix and the values of k to fit it with."""
    folder, fashion = Path(os.environ["GPUPCA_TEST_DATA"]) / "matrices", data.fashion()

    def load(name):
        if name.endswith(".npy"):
            return np.load(folder / name)
        stored = np.load(folder / name)
        return scipy.sparse.load_npz(folder / name).toarray() if "indptr" in stored else stored["X"]

    halved = fashion.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(-1, 196)
    yield "Fashion-MNIST, halved", halved, (2, 10, 50, 0.9)
    yield "Fashion-MNIST, halved, over 255", halved / 255, (2, 10, 50, 0.9)
    yield "Fashion-MNIST over 255", fashion[:20_000] / 255, (10, 50)
    yield "DINOv2", load("dinov2_patch_tokens.npy").reshape(-1, 384), (2, 8, 24, 128)
    yield "MiniLM", load("minilm_sentences.npy"), (2, 16, 0.5, 128)
    yield "patches", load("patches12.npz").reshape(-1, 144), (2, 4, 16, 100)
    yield "patches over 255", load("patches12.npz").reshape(-1, 144) / 255, (2, 4, 16)
    yield "genotypes", data.genomes()[:300], (2, 10)
    yield "neurons", np.log1p(load("neurons10k_counts.npz")[:, :300]), (5, 20)
    yield "NCI60", load("nci60.npz"), (3, 10)
    yield "Tennessee Eastman", load("tep_test_fault00.npy"), (2, 5)


def made_up(xp):
    random, n = np.random.default_rng(0), 100_000
    noise, smooth = random.standard_normal((n, 48)), data.made_up(60_000, 64)
    for shape, counts in {(50_000, 32): (8, 0.9), (70_000, 128): (16, 32), (200_000, 16): (4, None)}.items():
        yield "workload", workloads.make(xp, workloads.Workload(shape, shape, 1, "", "copy")).get(), counts
    yield "smooth", smooth, (5, 20, 60)
    yield "sorted", smooth[np.argsort(smooth[:, 0])], (5, 24)
    yield "float16's grid", smooth.astype(np.float16), (8, 30)
    yield "units", smooth * 10 ** random.uniform(-2, 2, 64), (3, 10, 30)
    yield "counts", data.made_up_counts(30_000, 200, 0.1).toarray(), (5, 30)
    yield "white", noise, (4, None)
    yield "three columns", noise[:, :3] @ random.standard_normal((3, 3)) + 5, (1, None)
    yield "heavy tails", random.standard_t(2, (n, 48)) @ random.standard_normal((48, 48)), (3, 12)
    yield "clusters in order", 0.3 * noise + np.repeat(random.standard_normal((20, 48)), n // 20, axis=0), (5, 19, 24)
    yield "two values", np.where(noise + noise[:, :1] > 0, 1.00048, -1.00048), (1, 8)
    yield "one-hot", 0.7 * np.eye(36)[random.choice(36, n, p=np.arange(1, 37) / 666)], (4, 20)
    yield "trend", noise + np.linspace(0, 30, n)[:, None] * random.standard_normal(48), (1, 5)
    stretches = np.repeat(random.standard_normal((8, 48)), n // 8, axis=0)
    yield "constant stretches", stretches + noise * (np.arange(n) < n // 5)[:, None], (3, 7, 12)


def tensor_fit(X, k):
    """The first rung's answer, whatever its estimate, and that estimate as a share of the allowance."""
    estimates = []

    def accept(spectrum, moments, problem, precision, components):
        estimates.append((spectrum.errors / spectrum.values).max() / TOL)
        return check_accuracy(replace(spectrum, errors=0 * spectrum.errors), moments, problem, FLOAT64, components)

    solver = "covariance_eigh" if X.shape[0] > X.shape[1] else "gram"
    with (
        patch.object(plan, "_precisions", lambda offered, *_: offered[:1]),
        patch.object(run, "check_accuracy", accept),
    ):
        return gpupca.PCA(k, device="cuda", svd_solver=solver).fit(X), estimates[0]


def main():
    card, rows = cuda.open_device(None), []
    for name, matrix, counts in (*real(), *made_up(card.xp)):
        matrix = matrix.astype(np.float32)
        X, exact = card.asarray(matrix), data.exact_pairs(matrix, min(len(matrix) - 1, matrix.shape[1]))
        for k in counts:
            (tensor, estimate), default = tensor_fit(X, k), gpupca.PCA(k, device="cuda").fit(X)
            true, used = (
                data.promise_error(p.model_.variances, p.model_.components, exact) / TOL for p in (tensor, default)
            )
            report = default.report_
            rows.append((true, estimate, used, report.passes == (2 if report.solver == "gram" else 1)))
            outcome = f"{report.precision}, passes {report.passes}"
            print(f"{name} {matrix.shape}, k={k}: {true:.3f}, estimate {estimate:.3f}; {outcome}", file=sys.stderr)
    true, estimate, used, at_once = np.array(rows).T
    easy = true < 0.2
    print(f"{card.describe()}\n{len(rows)} fits")
    print(f"Estimate over true error: least {(estimate / true).min():.1f}, median {np.median(estimate / true):.1f}")
    print(f"Most of the allowance that a default fit used: {used.max():.2f}")
    print(f"No climb, where tensor cores use under a fifth of it: {at_once[easy].sum():.0f} of {easy.sum()}")


if __name__ == "__main__":
    main()
