"""Python's keywords become flags in errors, but the user's own words are left alone."""

from pathlib import Path

import numpy as np
import pytest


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
