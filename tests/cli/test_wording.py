"""Python's keywords become flags in errors, but the user's own words are left alone."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from gpupca import scan
from gpupca.cli.flags import with_flags


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("n_components=10.npy", "n_components=10.npy"),
        ("runs/n_components=10/x.npy", "runs/n_components=10/x.npy"),
        ("*/x.npy", "n_components=10/x.npy"),
        ("*.npy", "n_components=10.npy"),
    ],
)
def test_a_path(run, given, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.ones((5, 2), complex))
    assert path in run(f"fit {given}", fails=True).stderr


def test_a_folder(run):
    Path("n_components=10").mkdir()
    assert "n_components=10 holds no" in run("fit n_components=10", fails=True).stderr


@pytest.mark.parametrize(
    ("text", "keyword", "flag"),
    [
        ("id,skip=3\nx,1\ny,2,7\nz,3\nw,4\n", "with skip=3.", "with --skip 3."),
        ("k,a,b\nx,1,2\nTotal,1,2\ny,3,4\nTotal,3,4\n", "skip=[3, 5], or say keep_totals=True", "--skip 3,5, or say"),
        ("k,2019,2020\nA,1500,3000\nB,2500,1000\nC,1700,900\n", "or header=False", "--header or --no-header"),
    ],
)
def test_python_names_the_keyword_and_the_command_line_the_flag(run, text, keyword, flag):
    Path("{skip=3}.csv").write_text(text)
    with pytest.raises(ValueError) as caught:
        scan("{skip=3}.csv").matrix()
    error = pickle.loads(pickle.dumps(caught.value))  # as from a Dask worker
    assert keyword in str(error) and "--" not in str(error)
    assert flag in with_flags(str(error))
    message = run("fit {skip=3}.csv", fails=True).stderr
    assert flag in message and "{skip=3}.csv" in message
