"""Data on disk and in batches; peak memory on files far larger than the budget; and growth with size."""

import json
import re
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from sklearn import decomposition

import gpupca
from bench.conftest import OURS
from bench.data import exact_pairs, made_up, made_up_counts, promise_error
from bench.peers import fitted
from gpupca.sources.npy import npy_sink

CLASSES = {OURS: gpupca.IncrementalPCA, "scikit-learn IncrementalPCA": decomposition.IncrementalPCA}
BATCH = 8192


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    X, path = made_up(400_000, 384), tmp_path_factory.mktemp("disk") / "x.npy"
    np.save(path, X)
    exact = exact_pairs(X, 384)
    yield path, lambda result: promise_error(*result, exact)
    path.unlink()


@pytest.mark.parametrize("contender", CLASSES)
def test_from_disk(race, on_disk, contender):
    path, error = on_disk
    pca, data = CLASSES[contender](32, batch_size=BATCH), path if contender == OURS else np.load(path, "r")
    race("400k x 384 float32 on disk, k=32", contender, lambda: fitted(pca.fit(data)), error)


@pytest.mark.parametrize("contender", CLASSES)
def test_partial_fit(race, on_disk, contender):
    X = np.load(on_disk[0])

    def fit():
        pca = CLASSES[contender](32)
        for start in range(0, len(X), BATCH):
            pca.partial_fit(X[start : start + BATCH])
        return fitted(pca)

    race("the same through partial_fit", contender, fit, on_disk[1])


def run_command(*arguments):
    """Its output, seconds and peak bytes. A child's ru_maxrss starts from its parent's, so it reports its own."""
    code = "from gpupca.cli import main; main(standalone_mode=False); print(open('/proc/self/status').read())"
    started, flags = time.perf_counter(), ["--memory", "256MB", "--device", "cpu"]
    output = subprocess.run(
        [sys.executable, "-c", code, *arguments, *flags], capture_output=True, text=True, check=True
    )
    return output.stdout, time.perf_counter() - started, int(re.search(r"VmHWM:\s*(\d+)", output.stdout)[1]) * 1024


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    "shape", [(8_000_000, 256), (1000, 2_000_000), (45_000, 45_000)], ids=["tall", "wide", "square"]
)
def test_8_gigabytes(tmp_path, capsys, shape):
    """The file is built from its own SVD, so the answer is known: 40 variances that fall as 1/i."""
    (n, d), random, deviations = shape, np.random.default_rng(0), 100 * np.arange(1, 41) ** -0.5
    left = random.standard_normal((n, 40))
    left -= left.mean(axis=0)
    left = left @ (np.linalg.inv(np.linalg.cholesky(left.T @ left)).T * deviations * (n - 1) ** 0.5)
    right, means = np.linalg.qr(random.standard_normal((d, 40)))[0].T, random.uniform(-1, 1, d)
    data, model, scores = (tmp_path / name for name in ("x.npy", "model.npz", "scores.npy"))
    try:
        with npy_sink(data, d, np.dtype(np.float32)) as sink:
            for start in range(0, n, step := 2**25 // d):
                sink[slice(start, min(start + step, n))] = left[start : start + step] @ right + means
        output, fit_seconds, fit_peak = run_command("fit", data, "-k", "10", "-o", model, "--json")
        _, transform_seconds, transform_peak = run_command("transform", model, data, "-o", scores)
    finally:
        data.unlink(missing_ok=True)
    pca, size = gpupca.load(model), model.stat().st_size
    error = promise_error(*fitted(pca), (deviations, right))
    with capsys.disabled():
        print(f"\n{n} x {d}: {pca.report_}; error {error:.0e}; model {size / 1e6:.0f} MB")
        print(f"  fit {fit_seconds:.1f} s, peak {fit_peak / 1e6:.0f} MB")
        print(f"  transform {transform_seconds:.1f} s, peak {transform_peak / 1e6:.0f} MB")
    assert json.JSONDecoder().raw_decode(output)[0]["n_components"] == 10
    assert error < 1e-4 and max(fit_peak, transform_peak) < 506e6 + size
    np.testing.assert_allclose(abs(np.load(scores)), abs(left[:, :10]), atol=1e-3 * deviations[0])
    scores.unlink()


def test_a_tall_fit_adds_little_to_its_input(capsys):
    X = made_up(1_000_000, 256)
    tracemalloc.start()
    gpupca.PCA(32, device="cpu").fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with capsys.disabled():
        print(f"\nA default fit of 1 GB adds {peak / X.nbytes:.1%}")
    assert peak < X.nbytes / 10


GROWING = {
    "rows": lambda times: made_up(200_000 * times, 128),
    "columns": lambda times: made_up(300, 80_000 * times),
    "non-zeros": lambda times: made_up_counts(10_000 * times, 5000, 0.03),
}


@pytest.mark.parametrize("what", GROWING)
@pytest.mark.parametrize("times", [1, 10])
def test_growth(race, what, times):
    X = GROWING[what](times)
    race(
        f"ten times the {what}",
        OURS if times == 1 else "gpupca, ten times",
        lambda: gpupca.PCA(10, device="cpu").fit(X),
    )
