"""The manual's map of the code is true."""

import re
import sys
import traceback
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import gpupca
from gpupca.backends.cpu import CPU

ROOT = Path(__file__).parent.parent
PACKAGE = Path(gpupca.__file__).parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text("utf-8")
MAX_FILES = 22
MAX_FRAMES = 13


def test_every_source_path_exists():
    sources = r"[\w/]+\.(?:py|cu)\b|(?<![\w/])(?:tests|bench|\.ci)/[\w/-]+(?:\.\w+)?"
    paths = {path for page in PAGES for path in re.findall(sources, page.read_text("utf-8"))}
    paths |= set(re.findall(r"`([\w/]+/)`", ARCHITECTURE))
    assert {"fit/run.py", "solvers/", ".ci/run"} <= paths
    assert not [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()]


def test_every_link_has_a_target():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {name}#{anchor}"


def test_a_plain_tall_fit_is_as_traced(monkeypatch):
    monkeypatch.setattr(CPU, "n_threads", lambda: 2)
    X = np.random.default_rng(0).standard_normal((30_000, 100), np.float32) / np.arange(1, 101, dtype=np.float32)
    pca = gpupca.PCA(5, device="cpu")
    files = set()
    stacks = []

    def place(code):
        return code.co_name, Path(code.co_filename).relative_to(PACKAGE).as_posix()

    def is_ours(code):
        return Path(code.co_filename).is_relative_to(PACKAGE)

    def record(frame, event, _):
        if event == "call" and is_ours(frame.f_code):
            files.add(frame.f_code.co_filename)
            if frame.f_code.co_name == "syrk":
                codes = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
                stacks.append([place(code) for code in reversed(codes) if is_ours(code)])

    with threadpool_limits(2):
        pca.fit(X)  # Imports and caches are no part of the trace.
        sys.setprofile(record)
        try:
            pca.fit(X)
        finally:
            sys.setprofile(None)

    assert stacks[0] == re.findall(r"(?m)^\| `(\w+)` \| `([\w/]+\.py)` \|", ARCHITECTURE)
    assert len(stacks[0]) <= MAX_FRAMES
    assert len(files) <= MAX_FILES
    assert (pca.report_.solver, pca.report_.precision, pca.report_.passes) == ("covariance_eigh", "float32", 1)
