import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from gpupca.io import scan
from gpupca.io.errors import LeftOutWarning
from tests.formats.reading import labels, read, values

X = np.random.default_rng(0).normal(size=(6, 4))


def table(path, names="abcd", rows=X):
    lines = [["name", *names], *([f"r{i}", *map(repr, row)] for i, row in enumerate(rows.tolist()))]
    path.write_text("\n".join(map(",".join, lines)))
    return path


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"columns": ["c", "a"]}, "ca"),
        ({"columns": "c, a"}, "ca"),
        ({"columns": "b:d"}, "bcd"),
        ({"columns": "2-3"}, "ab"),
        ({"columns": "[ad]*"}, "ad"),
        ({"columns": "a:c", "drop": "b"}, "ac"),
        ({"drop": -1}, "abc"),
        ({"drop": "2", "labels": "c"}, "bd"),
    ],
)
def test_choosing_columns(tmp_path, options, kept):
    found = scan(table(tmp_path / "t.csv"), **options)
    assert found.feature_names == list(kept)
    assert found.label_names == ["name", *options.get("labels", "")]
    assert_array_equal(values(found), X[:, ["abcd".index(name) for name in kept]])


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pa.array, lambda mask: list(np.array(mask))])
@pytest.mark.parametrize("mask", [[True, False, False, True], [False, True, False, False, True]])
def test_a_mask_covers_the_features_or_all_the_columns(tmp_path, form, mask):
    path = table(tmp_path / "t.csv")
    assert scan(path, columns=form(mask)).feature_names == ["a", "d"]
    assert scan(path, drop=form(mask)).feature_names == ["b", "c"]
    assert scan(path, labels=form(mask)).label_names == ["name", "a", "d"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": [True, False]}, "mask has 2 entries, but .* has 5 columns, 4 of them features"),
        ({"drop": True}, "mask has 1 entries"),
        ({"columns": [False] * 4}, "No column of numbers is left"),
        ({"columns": [True, 3]}, "True is no column"),
        ({"columns": [1.5]}, "1.5 is no column"),
        ({"skip": np.arange(7) == 3}, "not a mask"),
    ],
)
def test_a_mask_is_never_read_as_indices(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        scan(table(tmp_path / "t.csv"), **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "given", ["s", "s/**", "s/**/*", "s/**/*.csv", "s/**/**/*.csv", ["s/2", "s"], ["s", "s/a.csv"], ["s/2/*", "s/*"]]
)
def test_each_file_is_read_once(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s/2").mkdir(parents=True)
    (tmp_path / "s/empty").mkdir()
    table(tmp_path / "s/2/b.csv", rows=X[:2])
    table(tmp_path / "s/a.csv", rows=X[2:])
    (tmp_path / "s/latest.csv").symlink_to("a.csv")
    for marker in "_SUCCESS", "README.txt", ".a.csv.crc":
        (tmp_path / "s" / marker).touch()
    assert_array_equal(read(given), X)


def test_a_link_that_leads_back_up(tmp_path):
    table(tmp_path / "a.csv")
    (tmp_path / "again").symlink_to(tmp_path)
    assert_array_equal(read(tmp_path), X)


@pytest.mark.parametrize("pattern", ["", "*", "p.csv*"])
def test_a_file_beside_its_compressed_copy(tmp_path, pattern):
    text = table(tmp_path / "p.csv").read_bytes()
    (tmp_path / "p.csv.gz").write_bytes(gzip.compress(text))
    with pytest.warns(LeftOutWarning, match=r"as copies .*p\.csv\.gz"):
        assert_array_equal(read(tmp_path / pattern), X)
    table(tmp_path / "p.csv", rows=X[:3])
    with pytest.raises(ValueError, match="look like one file, but hold different data"):
        scan(tmp_path / pattern)


@pytest.mark.parametrize("name", ["q.xlsx", "part-00001", "_q.csv", "readme_2.csv", "_temporary/q.csv"])
def test_a_file_that_is_passed_over_is_named(tmp_path, name):
    table(tmp_path / "p.csv")
    (tmp_path / "_temporary").mkdir()
    table(tmp_path / name)
    with pytest.warns(LeftOutWarning, match=(name := name.partition("/")[0])):
        found = scan(tmp_path)
    assert found.shape == X.shape
    assert name in found.summary()


@pytest.mark.parametrize("name", ["q.csv.zip", "q.csv.zst"])
def test_a_shard_that_cannot_be_unpacked_is_refused(tmp_path, name):
    table(tmp_path / "p.csv")
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=f"{name} while it is packed"):
        scan(tmp_path)
    assert scan(tmp_path / "*.csv").shape == X.shape


def test_a_column_of_an_array_as_a_label(tmp_path):
    np.save(tmp_path / "a.npy", X)
    found = scan(tmp_path / "a.npy", labels="4")
    assert (found.shape, labels(found)) == ((6, 3), {"column_4": X[:, 3].tolist()})


def test_features_are_matched_by_name(tmp_path):
    found = scan(table(tmp_path / "t.csv"))
    assert_array_equal(values(found, ["d", "a"]), X[:, [3, 0]])
    with pytest.raises(ValueError, match=r"no column for the feature 'B'\. The nearest name is 'b'"):
        found.matrix(["a", "B"])
    with pytest.raises(ValueError, match="'a' is used twice"):
        scan(table(tmp_path / "t.csv", "abad")).matrix(["b", "a"])


def test_shards_are_matched_by_name_in_counting_order(tmp_path):
    table(tmp_path / "part-10.csv", "dcba", X[:2, ::-1])
    table(tmp_path / "part-9.csv")
    (tmp_path / "_SUCCESS").touch()
    for paths in (tmp_path, tmp_path / "part-*.csv", tmp_path / "*"):
        assert_array_equal(read(paths), np.vstack([X, X[:2]]))
    assert scan(tmp_path).locate(7).endswith("part-10.csv, data row 2 ('r1')")


@pytest.mark.parametrize("order", [1, -1])
def test_a_shard_that_lacks_a_feature_is_named(tmp_path, order):
    paths = [table(tmp_path / "full.csv"), table(tmp_path / "short.csv", "abd", X[:, :3])]
    with pytest.raises(ValueError, match=r"short\.csv has no column for the feature 'c'"):
        read(paths[::order])


def test_shards_of_different_formats(tmp_path):
    np.save(tmp_path / "b.npy", X)
    found = scan([table(tmp_path / "a.csv"), tmp_path / "b.npy"])
    assert_array_equal(values(found), np.vstack([X, X]))
    assert labels(found)["name"][5:7] == ["r5", ""]
    with pytest.raises(ValueError, match="several kinds of file"):
        scan(tmp_path)


def test_nothing_to_read(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        scan(tmp_path / "absent*.csv")
    with pytest.raises(ValueError, match="holds no data file"):
        scan(tmp_path)


def test_small_files_load_no_heavy_library(tmp_path):
    np.save(tmp_path / "a.npy", X)
    table(tmp_path / "a.csv")
    code = (
        "import sys; from gpupca.io import scan; scan('a.npy').matrix(); scan('a.csv').matrix();"
        "print(*{'pandas', 'pyarrow', 'h5py', 'zarr', 'scipy'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip()
