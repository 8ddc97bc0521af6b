"""The GPU benchmark still runs, in its tiny mode on the stand-in."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench.gpu import workloads
from bench.gpu.__main__ import summarise, table


def test_tiny_mode_runs_every_workload_and_reports_no_time(tmp_path):
    command = [sys.executable, "-m", "bench.gpu", "--tiny", "--out", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row for row in rows if row["status"].startswith("failed")] == []
    assert {row["workload"] for row in rows if row.get("within_tolerance")} == set(workloads.WORKLOADS)
    assert {row["warm"] for row in rows} == {None}
    assert (tmp_path / "results.md").read_text() == done.stdout


def test_the_table_gives_ratios_shares_and_failures():
    def row(contender, warm, error):
        times = {"cold": 3, "warm": warm, "error": error, "work": 1e9}
        return {"workload": "narrow", "contender": contender, "status": "ok", **times}

    records = [{"limit": "copy", "rate": 4e9, "card": "A card"}, row("gpupca", 0.5, 1e-6), row("peer", 1, 1e-2)]
    text = table(summarise("passed", records, tiny=False))
    assert "| gpupca | 3 s | 0.5 s | 1.00x | 50% | 1e-06 | ok |" in text
    assert "| peer | 3 s | 1 s | 2.00x | 25% | 1e-02 | outside tolerance |" in text
    assert text.count("failed: did not start") == len(workloads.WORKLOADS) - 1


@pytest.mark.parametrize("shape", [(400, 30), (30, 400), (400, 300)])
def test_the_reference_answers_are_exact(card, monkeypatch, shape):
    monkeypatch.setattr(workloads, "DIRECTIONS", 8)  # so that the last shape is iterated
    monkeypatch.setattr(workloads, "PIECE", 4000)
    X = workloads.make(card.xp, workloads.Workload(shape, shape, 5, "", "copy"))
    host = X.get().astype(np.float64)
    expected = np.linalg.svd(host - host.mean(axis=0), compute_uv=False)[:5] ** 2 / (len(host) - 1)
    np.testing.assert_allclose(workloads.exact_variances(card.xp, X, 5), expected, rtol=1e-9)
