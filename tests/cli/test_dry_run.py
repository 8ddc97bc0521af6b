"""What --dry-run says is what the fit then does."""

import json
import re

import numpy as np
import pytest
import scipy.sparse as sp
from click.testing import CliRunner

import gpupca
from gpupca.cli import main
from tests.truth import known

TALL = known(20_000, np.arange(1, 81) ** -0.5, 80).astype(np.float32)
CASES = {
    "tall": (TALL, "-k 5"),
    "wide": (TALL.T, "-k 5"),
    "small": (TALL[:200, :5], "-k 2"),
    "no missing values to drop": (TALL, "-k 5 --missing drop"),
    "missing values to drop": (np.where(TALL > 0.9, np.nan, TALL), "-k 5 --missing drop"),
    "missing values to fill": (np.where(TALL > 0.9, np.nan, TALL), "-k 5 --missing mean"),
    "integers have no missing values": ((TALL * 1000).astype(np.int16), "-k 5 --missing mean"),
    "near a square": (np.random.default_rng(0).standard_normal((200, 150), np.float32), "-k all"),
    "qr": (TALL, "-k 5 --solver full"),
}


def run(*arguments):
    return CliRunner().invoke(main, ["fit", *map(str, arguments)])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", ["npy", "npz"])
def test_the_plan_is_the_fit(tmp_path, device, case, kind):
    (X, flags), path = CASES[case], tmp_path / f"x.{kind}"
    (np.save if kind == "npy" else np.savez_compressed)(path, X)
    flags = [path, "--device", device, *flags.split()]
    plan = json.loads(run(*flags, "--dry-run", "--json").stdout)["plan"]
    assert run(*flags, "-o", tmp_path / "model.npz").exit_code == 0
    report = gpupca.load(tmp_path / "model.npz").report_
    said = re.search(r"(\w+) on (\S+) in (\w+): (\d+) pass\w*(?: \((\d+) if there are missing values)?", plan)
    passes = said[5] if said[5] and np.isnan(X).any() else said[4]
    assert (*said.groups()[:3], int(passes)) == (report.solver, report.device, report.precision, report.passes)


def test_a_fraction_out_of_reach_fails_the_dry_run_too(tmp_path):
    sp.save_npz(tmp_path / "x.npz", sp.random_array((5000, 5000), density=0.005, format="csr", rng=0))
    for flags in ["--dry-run"], []:
        result = run(tmp_path / "x.npz", "--memory", "256MB", *flags)
        assert result.exit_code == 1
        assert "Ask for a count, such as -k 50" in result.stderr
    assert run(tmp_path / "x.npz", "--memory", "256MB", "--dry-run", "-k", 50).exit_code == 0


def test_the_report_tells_of_a_hand_over(tmp_path):
    gpupca.PCA(5, device="cpu").fit(np.random.default_rng(0).standard_normal((1500, 3000))).save(tmp_path / "m.npz")
    report = gpupca.load(tmp_path / "m.npz").report_
    assert (report.solver, report.passes - report.krylov_passes) == ("gram", 2)
    assert f"({report.krylov_passes} by krylov, which then handed over)" in repr(report)
