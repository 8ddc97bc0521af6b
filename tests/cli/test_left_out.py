"""The command line says once what it leaves out, however far down the file that is."""

import pytest
from click.testing import CliRunner

from gpupca.cli import main


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("at", [10, 2_500])
def test_an_empty_row_is_counted(tmp_path, at):
    rows = [f"{i % 7},{i % 11}" for i in range(at + 50)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b", *rows[:at], ",", *rows[at:]]))
    result = CliRunner().invoke(main, ["fit", str(tmp_path / "t.csv"), "--scores", str(tmp_path / "s.csv")])
    assert result.exit_code == 0
    assert result.stderr.count(f"left out 1 empty or commented row: line {at + 2}.") == 1
