import json

import numpy as np
import pytest
from click.testing import CliRunner

import gpupca
from gpupca.cli import main
from tests.batched.members import assert_each_is_its_own_pca, batch

X = batch(["plain", "low rank", "far"], 20, 5, "f4")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_it_writes_the_models_and_the_scores():
    result = run("fit x.npy --batched --scale --whiten --threads 1 -o m.npz --scores s.npy --json")
    pca, facts = gpupca.load("m.npz"), json.loads(result.stdout)
    assert (pca.n_components, pca.scale, pca.whiten) == (0.95, True, True)
    assert_each_is_its_own_pca(pca, X)
    np.testing.assert_array_equal(np.load("s.npy"), pca.transform(X), strict=True)
    assert (facts["batch_shape"], facts["n_samples"], facts["n_features"]) == ([3], [20] * 3, 5)
    assert facts["n_components"] == pca.n_components_.tolist()
    assert facts["explained_variance"] == pca.explained_variance_.tolist()
    assert "holds a batch of models" in run("transform m.npz x.npy -o t.npy").stderr


def test_the_table_gives_the_range_of_each_share():
    lines = run("fit x.npy --batched -k 2").stdout.splitlines()
    shares = sorted(gpupca.PCA().fit(x).explained_variance_ratio_[0] for x in X)
    assert lines[0] == "3 matrices of 20 samples x 5 features, keeping 2 components"
    assert lines[2].split() == ["PC1", *(f"{share:.2%}" for share in shares)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("flat.npy", "not read as a stack"),
        ("x.npy --drop 1", "not read as a stack"),
        ("x.npy --scores s.csv", "end its name with .npy"),
        ("x.npy -o m.mat", "end its name with .npz"),
        ("x.npy --scores x.npy", "it is an input"),
        ("x.npy --dry-run", "--batched cannot be combined with --dry-run"),
        (
            "gap.npy",
            "Member 1: Input contains NaN at row 0, column 0 (counting from 0). Fill it, or fit with --missing",
        ),
    ],
)
def test_refusals(line, message):
    np.save("flat.npy", X[0])
    np.save("gap.npy", X * np.array([1, np.nan, 1])[:, None, None])
    result = run(f"fit --batched {line}")
    assert result.exit_code and message in result.stderr
