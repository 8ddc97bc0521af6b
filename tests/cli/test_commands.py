import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.stats
from numpy.testing import assert_allclose

import gpupca
from gpupca.cli import main
from gpupca.errors import PrecisionError
from gpupca.io import scanning


def exact(frame, scale=False):
    """Variances, axes and scores from a plain SVD, with each axis's largest entry positive."""
    centred = ((frame - frame.mean()) / (frame.std() if scale else 1)).to_numpy()
    _, singular, axes = np.linalg.svd(centred, full_matrices=False)
    axes *= np.sign(axes[range(len(axes)), abs(axes).argmax(axis=1)])[:, None]
    return singular**2 / (len(frame) - 1), axes, centred @ axes.T


@pytest.fixture(params=["held", "streamed"])
def size(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(scanning, "CHUNK_CELLS", 0)


def test_demo_gives_the_published_numbers(run):
    printed = run("demo").stdout
    assert all(number in printed for number in ("517.7969", "97.89%", "-0.6785", "0.7553"))


@pytest.mark.usefixtures("size")
def test_fit_prints_only_json_and_says_what_it_read(run, frame):
    result = run("fit data.csv -k 3 --scale --json")
    facts, variances = json.loads(result.stdout), exact(frame, scale=True)[0]
    assert (facts["n_samples"], facts["n_features"], facts["n_components"]) == (30, 4, 3)
    assert_allclose(facts["explained_variance"], variances[:3])
    assert_allclose(facts["explained_variance_ratio"], variances[:3] / 4)
    assert all(line in result.stderr for line in ("30 rows x 4 features", "labels: sample", "header: line 1"))


@pytest.mark.parametrize(("flag", "share"), [("", 0.95), ("-k 0.6", 0.6), ("-k 99%", 0.99), ("-k all", 1 - 1e-9)])
def test_k(run, frame, flag, share):
    variances = exact(frame)[0]
    count = 1 + (variances.cumsum() < share * variances.sum()).sum()
    assert json.loads(run(f"fit data.csv --json {flag}").stdout)["n_components"] == count


def test_no_center_and_whiten(run, frame):
    facts = json.loads(run("fit data.csv -k 4 --no-center --json").stdout)
    assert_allclose(facts["explained_variance"], np.linalg.svd(frame, compute_uv=False) ** 2 / 30)
    run("fit data.csv -k 4 --whiten --threads 1 --memory 64MB --device cpu --scores s.npy")
    assert_allclose(np.cov(np.load("s.npy").T), np.eye(4), atol=1e-10)


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_labelled_scores_and_back(run, frame, kind):
    def load(name):
        return getattr(pd, f"read_{kind}")(f"{name}.{kind}").set_index("sample")

    frame.assign(batch=7)[["d", "batch", "b", "a", "c"]].to_csv("new.csv")
    run(f"fit data.csv -k 4 -o m.npz --scores s.{kind}")
    run(f"transform m.npz new.csv --labels batch -o t.{kind}")
    run(f"inverse m.npz t.{kind} -o back.{kind}")
    assert list(load("s").index) == list(frame.index)
    assert_allclose(load("s"), exact(frame)[2], atol=1e-10)
    assert_allclose(load("t")[["PC1", "PC2", "PC3", "PC4"]], load("s"))
    assert list(load("back")) == ["batch", *"abcd"]
    assert_allclose(load("back")[list("abcd")], frame)


@pytest.mark.usefixtures("size")
def test_missing_values(run, frame):
    frame.loc["s6", "c"] = np.nan
    frame.to_csv("data.csv")
    refusal = run("fit data.csv", fails=True).stderr
    assert "data row 7 ('s6'), column 'c': the value is missing. Say --missing" in refusal
    filled = json.loads(run("fit data.csv -k 4 --missing mean --json").stdout)
    assert_allclose(filled["explained_variance"], exact(frame.fillna(frame.mean()))[0])
    assert "Left out 1 of 30 rows" in run("fit data.csv -k 4 --missing drop --scores s.csv").stderr
    scores = pd.read_csv("s.csv", index_col=0)
    assert scores.loc["s6"].isna().all()
    assert_allclose(scores.dropna(), exact(frame.dropna())[2], atol=1e-10)


def test_exports_reproduce_the_scores(run, frame):
    variances, _, scores = exact(frame, scale=True)
    run("fit data.csv -k 4 --scale -o m.npz")
    run("export m.npz -o m.mat")
    run("export m.npz -o m.csv")
    mat, table = scipy.io.loadmat("m.mat"), pd.read_csv("m.csv", index_col=0)
    assert_allclose((frame.to_numpy() - mat["mu"]) / mat["sigma"] @ mat["coeff"], scores, atol=1e-10)
    assert_allclose(mat["explained"].ravel(), variances * 25)
    rows = table.loc[list(frame)]
    assert_allclose((frame - rows["center"]) / rows["scale"] @ rows.iloc[:, 2:], scores, atol=1e-10)
    assert_allclose(table.loc["(variance)", "PC1":], variances)


@pytest.mark.usefixtures("size")
def test_monitor(run, frame):
    variances, axes, _ = exact(frame)
    new = frame.copy()
    new.iloc[3] += 20 * variances[0] ** 0.5 * axes[0]
    new.iloc[8] += 20 * variances[2] ** 0.5 * axes[2]
    new.to_csv("new.csv")
    run("fit data.csv -k 2 -o m.npz")
    facts = json.loads(run("monitor m.npz new.csv -o alarms.csv --level 0.9999 --json").stdout)
    table, scores = pd.read_csv("alarms.csv", index_col=0), (new - frame.mean()).to_numpy() @ axes.T
    assert_allclose(table["T2"], (scores[:, :2] ** 2 / variances[:2]).sum(axis=1))
    assert_allclose(table["Q"], (scores[:, 2:] ** 2).sum(axis=1))
    assert [list(table.index[table[name] == 1]) for name in ("T2_alarm", "Q_alarm")] == [["s3"], ["s8"]]
    assert (facts["t2_alarms"], facts["q_alarms"]) == (1, 1)
    assert facts["t2_limit"] == pytest.approx(2 * (30**2 - 1) / (30 * 28) * scipy.stats.f.ppf(0.9999, 2, 28))


def test_report(run, frame):
    run("fit data.csv -k 2 --report r.html")
    page, variances = Path("r.html").read_text("utf-8"), exact(frame)[0]
    assert "data.csv" in page
    assert f"{variances[0] / variances.sum():.1%}" in page


def test_info(run, frame):
    fitted = run("fit data.csv -o m.npz --json").stdout
    assert run("info m.npz --json").stdout == fitted
    assert "30 samples x 4 features" in run("info m.npz").stdout
    assert "30 rows x 3 features" in run("info data.csv --drop b").stdout
    assert run("devices").stdout.startswith("cpu")


@pytest.mark.usefixtures("size")
def test_dry_run_writes_nothing(run, frame):
    assert "peak working memory" in run("fit data.csv --dry-run -o m.npz --scores s.csv").stdout
    assert list(Path().iterdir()) == [Path("data.csv")]


def test_progress_is_for_terminals_or_on_request(run, frame):
    assert "B/s" not in run("fit data.csv").stderr
    assert "B/s" in run("fit data.csv --progress").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv", "absent.csv: No such file"),
        ("fit data.csv -k 9", "-k 9 must be between 1 and"),
        ("fit data.csv -k 1.5", "give a count"),
        ("fit data.csv --memory lots", "--memory must be"),
        ("fit data.csv --memory 10", "--memory"),
        ("fit data.csv --device tpu", "--device must be"),
        ("fit data.csv --drop e", "no column 'e'"),
        ("fit data.csv --skip x", "line numbers"),
        ("fit data.csv --encoding klingon", "unknown encoding"),
        ("fit data.csv --scores s.xlsx", "end its name"),
        ("fit data.csv -o s.npy", "--scores"),
        ("fit data.csv -o new.npz --scores nowhere/s.csv", "no folder"),
        ("fit data.csv --scores ./data.csv", "it is an input"),
        ("fit data.csv --scores link.csv", "it is an input"),
        ("fit data.csv -o data.csv", "it is an input"),
        ("fit data.csv -o s.csv --scores s.csv", "two outputs"),
        ("fit data.csv -o new.npz --report r.pdf", "end its name with .html"),
        ("fit empty.parquet --dry-run", "has no rows"),
        ("fit empty.parquet --skip 2", "not a text table"),
        ("fit m.npz", "is a gpupca model"),
        ("transform data.csv m.npz -o s.csv", "not a gpupca model"),
        ("transform m.npz data.csv -o data.csv", "it is an input"),
        ("transform m.npz short.csv -o old.csv", "no column for the feature 'c'"),
        ("transform m.npz infinite.csv -o old.csv", "data row 30 ('s29'), column 'a': the value is infinite"),
        ("inverse m.npz data.csv -o old.csv", "4 columns of scores, but m.npz gives 2"),
        ("export m.npz -o m.npz", "it is an input"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(run, frame, line, message):
    run("fit data.csv -k 2 -o m.npz")
    frame.drop(columns="c").to_csv("short.csv")
    frame.assign(a=[*frame["a"].iloc[:-1], np.inf]).to_csv("infinite.csv")
    frame[:0].to_parquet("empty.parquet")
    Path("old.csv").write_text("old")
    Path("link.csv").symlink_to("data.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(line, fails=True).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("fit data.csv -k 9", "-k 9 must"),
        ("fit data.csv --memory lots", "--memory must"),
        ("fit data.csv --device tpu", "--device must"),
        ("fit data.csv --solver gram --memory 10", "--solver auto"),
        ("fit data.csv --memory 10", "more with --memory "),
        ("fit data.csv --tol 2", "--tol must"),
        ("fit noise.npy -k 5 --solver krylov", "a larger --tol"),
        ("fit data.csv --skip 3-31", "or --transpose"),
    ],
)
def test_hints_are_shown_as_flags(run, frame, monkeypatch, line, words):
    def give_up(*_):
        raise PrecisionError("it did not converge")

    if "noise.npy" in line:
        np.save("noise.npy", np.random.default_rng(0).normal(size=(300, 200)))
        monkeypatch.setattr("gpupca.fit.run.check_accuracy", give_up)
    message = run(line, fails=True).stderr
    assert words in message
    assert not any(keyword in message for keyword in ("n_components=", "svd_solver", "memory="))


@pytest.mark.parametrize("command", main.commands)
def test_help_has_an_example(run, command):
    assert f"  gpupca {command}" in run(f"{command} --help").stdout.partition("Example")[2]


def test_a_fit_loads_no_heavy_library(frame):
    np.save("data.npy", frame.to_numpy())
    command = [sys.executable, "-X", "importtime", "-m", "gpupca", "fit", "data.npy", "--scores", "s.csv"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "numpy" in imports
    assert not {"sklearn", "pandas", "matplotlib", "pyarrow"} & set(imports)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(frame, number):
    np.save("data.npy", np.random.default_rng(0).random((100_000, 30)))
    command = [sys.executable, "-m", "gpupca", "fit", "data.npy", "--scores", "s.csv.gz"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not any(draft.stat().st_size for draft in Path().glob(".*.gz")):
            time.sleep(0.01)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode
    assert sorted(path.name for path in Path().iterdir()) == ["data.csv", "data.npy"]


@pytest.mark.parametrize("name", ["s.csv", "s.tsv", "s.parquet"])
def test_python_writes_the_same_files(run, frame, name):
    run(f"fit data.csv -k 4 -o model.npz --scores {name}")
    run(f"inverse model.npz {name} -o rows.csv")
    pca = gpupca.load("model.npz")
    assert pca.transform("data.csv", out=f"python_{name}") == f"python_{name}"
    pca.inverse_transform(name, out="python_rows.csv")
    for written in name, "rows.csv":
        assert Path(f"python_{written}").read_bytes() == Path(written).read_bytes()
    assert_allclose(pd.read_csv("python_rows.csv", index_col="sample"), frame)


def test_python_writes_a_table_from_any_input(frame):
    X = frame.to_numpy()
    pca = gpupca.PCA(2).fit(X)
    for data in X, iter([X[:7], X[7:]]):
        pca.transform(data, out="s.csv")
        assert_allclose(pd.read_csv("s.csv")[["PC1", "PC2"]], exact(frame)[2][:, :2])
    with pytest.raises(ValueError, match="is the input"):
        pca.transform("data.csv", out="data.csv")
    with pytest.raises(ValueError, match="end its name with"):
        pca.transform(X, out="s.xlsx")
