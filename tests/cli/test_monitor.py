"""Limits and notes on the command line, in the report and in charts."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

import gpupca
from gpupca import plot
from gpupca.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(line, status=0):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return invoke


def table(name, n, d, seed=0):
    X = np.random.default_rng(seed).standard_normal((n, d)) * np.linspace(2, 1, d)
    np.save(name, X)
    return X


def test_rows_with_missing_values_are_counted_apart(run):
    X = table("train.npy", 200, 5)[:10]
    X[:4, 1], X[9] = np.nan, 50
    np.save("new.npy", X)
    run("fit train.npy -k 2 --missing drop -o m.npz")
    text = run("monitor m.npz new.npy -o a.csv --level 0.9999").stdout
    assert "Q: 1 of 6 rows (16.67%)" in text and "Not checked: 4 of 10 rows" in text
    facts = json.loads(run("monitor m.npz new.npy -o a.csv --json").stdout)
    assert (facts["n_samples"], facts["n_checked"], facts["n_unchecked"]) == (10, 6, 4)
    np.save("new.npy", X[:4])
    assert "Not checked: 4 of 4 rows" in run("monitor m.npz new.npy -o a.csv").stdout


def test_a_model_without_the_spectrum_takes_limits_from_normal_rows(run):
    X, normal = table("train.npy", 300, 120), table("normal.npy", 400, 120, seed=1)
    run("fit train.npy -k 2 --solver krylov -o m.npz --report report.html")
    assert "Squared residual Q" in Path("report.html").read_text("utf-8")
    assert "--limits-from" in run("monitor m.npz train.npy -o a.csv", status=1).stderr
    assert not Path("a.csv").exists()

    centred, axes = normal - X.mean(axis=0), np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[2][:2]
    expected = np.quantile(((centred - centred @ axes.T @ axes) ** 2).sum(axis=1), 0.99)
    facts = json.loads(run("monitor m.npz train.npy -o a.csv --limits-from normal.npy --json").stdout)
    assert facts["q_limit"] == pytest.approx(expected)
    assert "it is an input" in run("monitor m.npz train.npy -o normal.npy --limits-from normal.npy", status=1).stderr

    pca = gpupca.load("m.npz")
    assert "99% limit" in plot.t2_chart(pca, X).get_title("left")
    assert plot.q_chart(pca, X, limits_from=normal).lines[-1].get_ydata()[0] == pytest.approx(expected)


def test_a_model_in_format_1_is_monitored_with_a_warning(run):
    pd.DataFrame(gpupca.datasets.hald(), columns=list("abcd")).to_csv("hald.csv", index=False)
    Path("m.npz").write_bytes((Path(__file__).parents[1] / "models" / "format-1.npz").read_bytes())
    result = run("monitor m.npz hald.csv -o a.csv --json")
    assert re.search("Warning: .*format 1.*--limits-from", result.stderr)
    assert json.loads(result.stdout)["n_checked"] == 13


def test_the_report_flags_a_typo_among_twenty_rows(run):
    X = table("rows.npy", 20, 6)
    X[11, 2] *= 1000
    np.save("rows.npy", X)
    run("fit rows.npy -k 4 --report report.html")
    page = Path("report.html").read_text("utf-8")
    assert re.search(r'<tr><th>12</th>\s*<td class="over">', page)
    limit = float(re.search(r"above the 99% limit, ([\d.]+)", page)[1])
    assert limit == pytest.approx(19**2 / 20 * stats.beta(2, 7.5).ppf(0.99), rel=5e-3)


def test_the_summary_names_a_column_far_below_the_rest(run):
    frame = pd.DataFrame(table("rows.npy", 50, 5) * [1, 1e-33, 1e-4, 0, 1], columns=list("abcde"))
    frame.to_parquet("rows.parquet")
    texts = [run("fit rows.parquet --scale -o m.npz --report report.html").stdout, run("info m.npz --json").stdout]
    texts += [repr(gpupca.load("m.npz").summary()), Path("report.html").read_text("utf-8").replace("&#39;", "'")]
    for text in texts:
        assert re.search(r"far below the median, [^:]+: 'b' \([\d.]+e-33\)\. ", text)
    assert "feature 1 " in repr(gpupca.PCA(scale=True).fit(frame.to_numpy()).summary())
    assert not gpupca.PCA().fit(frame).summary().notes
