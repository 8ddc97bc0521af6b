"""Integers beyond 2**53 in tables, whose columns may be of several types."""

import decimal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from gpupca.io import parquet
from tests.formats.reading import read

TIMES = [1_700_000_000_000_000_001 + 7 * i * i for i in range(40)]
COUNTS = [i * i % 17 for i in range(40)]
HALVES = [count + 0.5 for count in COUNTS]


@pytest.fixture(params=["text", "Parquet", "Parquet, by columns"])
def saved(request, tmp_path, monkeypatch):
    if request.param == "Parquet, by columns":
        monkeypatch.setattr(parquet, "OPEN_BYTES", 1)

    def saved(**columns):
        path = tmp_path / ("t.csv" if request.param == "text" else "t.parquet")
        (pyarrow.csv.write_csv if request.param == "text" else pq.write_table)(pa.table(columns), path)
        return path

    return saved


@pytest.mark.parametrize(("sign", "offset", "kind"), [(1, 0, "int64"), (-1, 0, "int64"), (1, 2**63, "uint64")])
@pytest.mark.parametrize("saved", ["text", "Parquet"], indirect=True)
def test_integers_alone_are_exact(saved, sign, offset, kind):
    times = [sign * time + offset for time in TIMES]
    matrix = read(saved(t=pa.array(times, kind), n=pa.array(COUNTS, "int16")))
    assert matrix.T.tolist() == [times, COUNTS]


@pytest.mark.parametrize(
    "columns",
    [
        {"t": TIMES, "x": HALVES},
        {"t": [*TIMES[:-1], None], "x": COUNTS},
        {"t": list(map(decimal.Decimal, TIMES)), "x": HALVES},
    ],
)
def test_beside_missing_values_or_fractions_they_are_refused(saved, columns):
    with pytest.raises(ValueError, match=rf"t\.\w+.* integers such as {TIMES[0]}, which float64 would round"):
        read(saved(**columns))
    assert read(saved(**columns), drop="t").shape == (40, 1)


@pytest.mark.parametrize("large", [[2**60 + 1024 * n for n in COUNTS], [2**55 * n + 1 for n in COUNTS]])
def test_rounding_that_does_no_harm_is_allowed(saved, large):
    assert_array_equal(read(saved(t=large, x=HALVES)), np.array([large, HALVES], float).T)


@pytest.mark.parametrize("gap", [None, [None, 1]])
def test_a_list_column_with_missing_values(tmp_path, gap):
    pq.write_table(pa.table({"v": [*([time, 1] for time in TIMES), gap]}), tmp_path / "t.parquet")
    with pytest.raises(ValueError, match="float64 would round"):
        read(tmp_path / "t.parquet")
