import shlex

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from gpupca.cli import main


@pytest.fixture
def frame(tmp_path, monkeypatch):
    """A table with labels, saved as data.csv in the working folder."""
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).normal(size=(30, 4)) @ np.random.default_rng(1).normal(size=(4, 4)) + 10
    frame = pd.DataFrame(values, pd.Index([f"s{i}" for i in range(30)], name="sample"), list("abcd"))
    frame.to_csv("data.csv")
    return frame


@pytest.fixture
def run():
    def run(line, fails=False):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return result

    return run
