import html
import re
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter

from gpupca import scan
from gpupca.datasets import hald
from gpupca.fit.run import fit
from gpupca.options import Options
from gpupca.report import image_shape, write_report
from tests.plot.test_figures import AWKWARD, normal


class Page(HTMLParser):
    """Text in the figures and outside them, the rows of the tables, and every tag and attribute."""

    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.attributes, self.drawn, self.written, self._into = source, set(), [], [], [], None
        self.feed(source)
        self.words = " ".join(" ".join(self.written).split())
        rows = re.findall(r"<tr>(.*?)</tr>", source, re.DOTALL)
        self.rows = [[html.unescape(cell) for cell in re.findall(r"<t[dh][^>]*>(.*?)</t", row)] for row in rows]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self._into = self.drawn if tag == "text" else self.written

    def handle_data(self, data):
        if data.strip():
            self._into.append(data)


@pytest.fixture
def report(tmp_path):
    def report(data, k=2, name="data.csv", labels=None, **options):
        path = tmp_path / name
        if isinstance(data, pd.DataFrame):
            data.to_csv(path, index=False)
        else:
            np.save(path := path.with_suffix(".npy"), data)
        found, options = scan(path, labels=labels), Options(k, **options)
        write_report(tmp_path / "report.html", fit(found, options), found, options)
        return Page((tmp_path / "report.html").read_text("utf-8"))

    return report


def test_the_page_states_the_fit_and_needs_nothing_else(report, tmp_path):
    with matplotlib.rc_context({"svg.image_inline": False, "text.usetex": True}):  # A user's settings are not used.
        page = report(pd.DataFrame(hald(), columns=list("abcd")).assign(dose=np.arange(13) / 7), 0.95, labels="dose")
    assert page.rows[1:3] == [
        ["PC1", "22.76", "517.8", "86.60%", "86.60%"],
        ["PC2", "8.216", "67.50", "11.29%", "97.89%"],
    ]
    for fact in (
        "2 components hold 97.9%",
        "13 rows, 4 features",
        "header: line 1",
        "the fewest that hold 95%",
        "on cpu",
    ):
        assert fact in page.words
    assert page.source.count("<svg") == 7 and "dose" in page.drawn and str(tmp_path) not in page.source
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert links and all(link.startswith(("data:", "#")) for link in links + re.findall(r"url\((.)", page.source))
    assert "script" not in page.tags and not any(name.startswith("on") for name, _ in page.attributes)


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text(report):
    texts = [*AWKWARD, "<script>x</script>", "遺伝子", "{{ 7 * 7 }}", '<g id="a">']
    frame = pd.DataFrame(normal(200, 10), columns=texts)
    frame.iloc[7] = 50
    frame["name"], frame["<i>$k$"] = [f"<u>{i}" for i in range(200)], [f"{text}\x01" for text in texts] * 20
    page = report(frame, name="<i>&$x$.csv")
    assert not page.tags & {"script", "i", "u"} and page.source.count("<b>") == 1
    assert set(page.drawn) >= {*texts, "<i>$k$", *(f"{text}\ufffd" for text in texts)}
    assert all(text in page.words for text in [*texts, "PCA of <i>&$x$.csv"])
    assert page.rows[4][:2] == ["8", "<u>7"]


@pytest.mark.filterwarnings("error")  # Matplotlib warns when text leaves no room for the axes.
def test_long_names_leave_room_for_the_figures(report):
    page = report(pd.DataFrame(normal(20), columns=["遺" * 300, "W" * 300 + "1", "W" * 300 + "2"]))
    assert {text[-2:] for text in page.drawn if "…" in text} == {"遺遺", "W1", "W2"}


def test_the_farthest_rows_are_named_across_blocks(report, tmp_path, device):
    X = normal(140_000).astype(np.float32)
    X[135_000, 2], X[40_000, 0] = 40, 60
    np.savez(path := tmp_path / "data.npz", X=X, id=np.arange(140_000) + 10**6)
    found, options = scan(path), Options(2, device=device)
    write_report(tmp_path / "report.html", fit(found, options), found, options)
    first, second = Page((tmp_path / "report.html").read_text("utf-8")).rows[4:6]
    assert (first[:2], second[:2]) == (["135,001", "1135000"], ["40,001", "1040000"])
    assert float(first[3].replace(",", "")) == pytest.approx(40**2, 0.01)
    assert float(second[2]) == pytest.approx(20**2, 0.03)


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (hald(), {"k": 1}, "Only one component"),
        (hald(), {"k": None, "whiten": "zca", "scale": True}, "no residual Q"),
        (normal(2), {"k": None}, "2 samples"),
        (np.ones((30, 3)), {}, "hold 0.0%"),
        (np.vstack([hald(), [np.nan] * 4]), {"missing": "drop"}, "were left out (1)"),
        (normal(8, 200_000).astype(np.float32), {}, "200,000 features"),
        (normal(9, 72).reshape(9, 6, 4, 3), {}, "mid-grey is zero"),
    ],
)
def test_odd_fits_give_a_small_page(report, data, options, words):
    page = report(data, **options)
    assert words in page.words and len(page.source) < 500_000 and not re.search(r"\bnan\b", page.words)


def test_thousands_of_labels_give_a_short_legend(report):
    page = report(
        pd.DataFrame(normal(25_000), columns=list("abc")).assign(shop=[f"s{i % 5000}" for i in range(25_000)])
    )
    assert "4,980 other labels" in page.drawn and len(page.source) < 1_000_000


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path):
    peaks = []
    for n in (1000, 300_000, 3_000_000):  # The first loads what is loaded once.
        np.save(path := tmp_path / f"{n}.npy", normal(n, 2).astype(np.float32))
        found, options = scan(path), Options(1, memory="8MB", device="cpu")
        model = fit(found, options)
        tracemalloc.start()
        write_report(tmp_path / "report.html", model, found, options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 5e6  # One float32 for each added row would take 11 MB.


@pytest.mark.parametrize(("blur", "shape"), [((0, 2, 2), (16, 16)), ((0, 0, 0), None), (None, None)])
def test_flat_rows_are_images_only_if_they_look_it(tmp_path, blur, shape):
    noise = np.random.default_rng(0).normal(size=(300, 16, 16))
    spectra = noise.reshape(300, -1).cumsum(axis=1)
    np.save(path := tmp_path / "x.npy", gaussian_filter(noise, blur).reshape(300, -1) if blur else spectra)
    assert image_shape(fit(path, Options(4)), scan(path)) == shape


def test_the_command_needs_no_window_system_or_scikit_learn(tmp_path):
    np.save(tmp_path / "x.npy", hald())
    code = """
import sys
from gpupca.cli import main
main("fit x.npy --report x.html".split(), standalone_mode=False)
assert not {"sklearn", "matplotlib.pyplot"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    assert "2 components hold 97.9%" in Page((tmp_path / "x.html").read_text("utf-8")).words
