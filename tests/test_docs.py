"""Every Python block of the README and the docs runs as written: a page's blocks in order, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


def script_of(text):
    """The blocks on the lines where the page has them, so that a traceback gives the page's line numbers."""
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += re.sub(f"(?m)^{block[1]}", "", block[2])
    return script


def run(text, folder):
    script, empty = folder / "page.py", folder / "empty"
    script.write_text(script_of(text), "utf-8")
    empty.mkdir()
    environment = os.environ | {"MPLBACKEND": "Agg", "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, script], cwd=empty, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    result = run(page.read_text("utf-8"), tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_broken_example_fails_at_its_line(tmp_path):
    result = run("```python\nx = 0\n```\n```py\nx = 1\n```\n- A list:\n  ```python\n  1 / x\n  ```\n", tmp_path)
    assert "line 9" in result.stderr and "ZeroDivisionError" in result.stderr
