"""Files written by R, MATLAB, Spark, AnnData and Cell Ranger, against shapes and sums found independently."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from gpupca.io import scan
from tests.formats.reading import read, values

DATA = Path(os.environ.get("GPUPCA_TEST_DATA", ""))
pytestmark = pytest.mark.skipif("GPUPCA_TEST_DATA" not in os.environ, reason="GPUPCA_TEST_DATA is not set")
EXPECTED = json.loads((DATA / "expected.json").read_text()) if "GPUPCA_TEST_DATA" in os.environ else {}
REFUSED = {
    "files/matlab/hald_octave_binary.mat": "Octave's own format",
    "files/matlab/scipy_testcomplex_7.4_GLNX86.mat": "complex",
    "files/parquet/apache_list_columns.parquet": "ragged: row 2",
    "files/singlecell/anndata_v0114_no_X.h5ad": "no matrix X",
}
KEYS = {"files/matlab/mat73_shapes_v73.mat": "x_10_10"}


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in REFUSED])
def test_shape_and_sum(name):
    expected, found = EXPECTED[name], scan(DATA / name, key=KEYS.get(name))
    shape = (expected["shape"][0], np.prod(expected["shape"][1:]))
    matrix = values(found).astype(np.float64)
    assert found.shape == matrix.shape == shape
    assert all(len(column) == shape[0] for column in found.labels.values())
    if "sum" in expected:
        assert np.nansum(matrix) == pytest.approx(expected["sum"], rel=1e-9, abs=1e-8)
        assert np.isnan(matrix).sum() == expected["missing"]


@pytest.mark.parametrize(("name", "message"), REFUSED.items())
def test_refusal(name, message):
    with pytest.raises(ValueError, match=message):
        read(DATA / name)


def test_matlab_73_is_turned_back():
    path = DATA / "files/matlab/mat73_shapes_v73.mat"
    assert read(path, key="x_10_10")[0].sum() == pytest.approx(5.57187, abs=1e-5)
    with pytest.raises(ValueError, match=r"key= among: x_10_10 \(10 x 10\), x_10_1_1_10"):
        scan(path)


@pytest.mark.parametrize(
    ("name", "options", "feature", "label", "first"),
    [
        ("text/usarrests_R_write_table.txt", {}, "Murder", "row", "Alabama"),
        ("text/decathlon_R_write_csv2.csv", {}, "100m", "Competition", "Decastar"),
        ("text/golub_genes_as_rows_R.tsv", {"transpose": True}, "AFFX-HUMISGF3A/M97935_MA_at", "sample", "ALL_1"),
        ("parquet/usarrests_pandas_index.parquet", {}, "Murder", "row", "Alabama"),
        ("numpy/wine_X_y.npz", {}, "alcohol", "y", 0),
        ("singlecell/10x_v3_mtx", {}, "ENSG00000279493", "barcode", "AAACCCAAGGAGAGTA-1"),
        ("singlecell/pbmc68k_reduced.h5ad", {"key": "raw/X"}, "HES4", "bulk_labels", "CD14+ Monocyte"),
    ],
)
def test_names_and_labels(name, options, feature, label, first):
    found = scan(DATA / "files" / name, **options)
    assert (found.feature_names[0], found.labels[label][0]) == (feature, first)
