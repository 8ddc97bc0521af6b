"""The GPU benchmark still runs, in its tiny mode on the stand-in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench.gpu import workloads
from bench.gpu.__main__ import pytest as run_pytest
from bench.gpu.__main__ import summarise, table, tally

ROOT = Path(__file__).parents[2]
# The command must work where only CuPy, scikit-learn and pytest-benchmark are installed.
BARE_MACHINE = """
import sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        absent = "click dask h5py hypothesis matplotlib ml_dtypes pandas polars psutil pyarrow tqdm zarr"
        return None if name in absent.split() else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""


@pytest.mark.slow
def test_tiny_mode_runs_every_workload_on_a_bare_machine_and_reports_no_time(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    command = [sys.executable, "-m", "bench.gpu", "--tiny", "--out", tmp_path]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    environment.pop("PYTEST_XDIST_WORKER", None)  # It would switch pytest-benchmark off in the child.
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + (tmp_path / "output.txt").read_text()
    tests = json.loads((tmp_path / "results.json").read_text())["tests"]
    assert tests["cases"]["passed"] >= 2
    assert "tests/estimators/test_frames.py" in tests["left_out"]
    assert "tests/engine/test_promise.py" not in tests["left_out"]
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row for row in rows if row["status"].startswith("failed")] == []
    assert {row["workload"] for row in rows if row.get("within_tolerance")} == set(workloads.WORKLOADS)
    assert {row["warm"] for row in rows} == {None}
    assert (tmp_path / "results.md").read_text() == done.stdout


def test_cases_past_the_deadline_are_counted_and_are_no_pass(tmp_path):
    log = tmp_path / "log"
    settings = {"GPUPCA_BENCH_MODE": "full", "GPUPCA_BENCH_LOG": str(log), "GPUPCA_BENCH_DEADLINE": "0"}
    environment = os.environ | settings | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    test = f"{__file__}::test_the_reference_answers_are_exact"
    status = run_pytest([test, "-p", "bench.gpu.suite"], None, tmp_path / "output", environment)
    tests = tally(status, [json.loads(line) for line in log.read_text().splitlines()])
    assert (tests["status"], tests["cases"]["not reached"]) == ("none ran", 3)


def test_the_table_gives_ratios_fractions_and_failures():
    def row(contender, warm, error, axis_error=1e-6):
        times = {"cold": 3, "warm": warm, "error": error, "axis_error": axis_error, "work": 1e9}
        return {"workload": "narrow", "contender": contender, "status": "ok", **times}

    records = [{"limit": "copy", "rate": 4e9, "card": "A card"}, row("gpupca", 0.5, 1e-6), row("peer", 1, 1e-2)]
    text = table(summarise("passed", [*records, row("askew", 1, 1e-6, 1e-2)], tiny=False))
    assert "| gpupca | 3 s | 0.5 s | 1.00x | 50% | 1e-06 | 1e-06 | ok |" in text
    assert "| peer | 3 s | 1 s | 2.00x | 25% | 1e-02 | 1e-06 | outside tolerance |" in text
    assert "| 1e-06 | 1e-02 | outside tolerance |" in text
    assert text.count("failed: did not start") == len(workloads.WORKLOADS) - 1


@pytest.mark.parametrize("shape", [(400, 30), (30, 400), (400, 300)])
def test_the_reference_answers_are_exact(gpu, monkeypatch, shape):
    monkeypatch.setattr(workloads, "DIRECTIONS", 8)  # so that the last shape is iterated
    monkeypatch.setattr(workloads, "PIECE", 4000)
    X = workloads.make(gpu.xp, workloads.Workload(shape, shape, 5, "", "copy"))
    host = X.get().astype(np.float64)
    _, values, components = np.linalg.svd(host - host.mean(axis=0), full_matrices=False)
    variances, exact = values[:5] ** 2 / (len(host) - 1), workloads.exact_pairs(gpu.xp, X)
    assert max(workloads.errors(variances[::-1], -components[:5][::-1], *exact)) < 1e-9
    components[0] = np.cos(0.01) * components[0] + np.sin(0.01) * components[1]
    expected = 0, np.sin(0.01) * (1 - values[1] / values[0])
    np.testing.assert_allclose(workloads.errors(variances, components[:5], *exact), expected, atol=1e-9)
