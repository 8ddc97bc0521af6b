import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpupca.io import writers
from tests.formats.reading import read

X = np.random.default_rng(0).normal(size=(9, 2))
TAGS = np.array(["=1+1", "+A1", "-A1", "@SUM(A1)", " =2", "-3.5", 'a "b", c', "two\nlines", "# x"], object)


def write(path, matrix=X, labels=()):
    assert writers.write(path, ["PC1", "PC2"], [matrix[:4], matrix[:0], matrix[4:]], labels) == 9


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["s.npy", "s.csv", "s.v1.TSV", "s.csv.gz", "s.parquet"])
def test_values_come_back_exactly(tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr(writers, "CHUNK_CELLS", 4)
    write(tmp_path / name, X.astype(dtype), [{"tag": TAGS[:5]}, {"tag": TAGS[5:]}])
    assert_array_equal(read(tmp_path / name).astype(dtype), X.astype(dtype))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_formulas_stay_text(tmp_path):
    write(tmp_path / "s.csv", labels=[{"=tag": TAGS, "PC1": np.arange(9)}])
    frame = pd.read_csv(tmp_path / "s.csv")
    assert list(frame) == ["'=tag", "PC1_", "PC1", "PC2"]
    assert frame["'=tag"].tolist() == [*("'" + TAGS[:5]), *TAGS[5:]]


def test_parquet_keeps_labels_as_they_are(tmp_path):
    chunks = [{"tag": TAGS[:7], "id": np.arange(7)}, {"tag": TAGS[7:], "id": np.array(["", "8"], object)}]
    write(tmp_path / "s.parquet", labels=chunks)
    frame = pd.read_parquet(tmp_path / "s.parquet")
    assert frame["tag"].tolist() == TAGS.tolist()
    assert_array_equal(frame["id"], [*range(7), np.nan, 8])


@pytest.mark.parametrize("name", ["s.csv", "s.parquet"])
@pytest.mark.parametrize("tags", [TAGS[:8], np.append(TAGS, "x")])
def test_a_failure_leaves_the_old_file(tmp_path, name, tags):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match="different numbers of rows"):
        write(tmp_path / name, labels=[{"tag": tags}])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_unknown_extension_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"end its name with \.npy"):
        write(tmp_path / "s.xlsx")
