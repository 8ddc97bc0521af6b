import bz2
import gzip
import lzma

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpupca.io import matrices, scan
from gpupca.io.csv import reader
from gpupca.io.errors import LeftOutWarning
from tests.formats.reading import labels, read, values

X = np.round(np.random.default_rng(0).normal(50, 20, (40, 3)), 2)
NAMES = [f"site {i}" for i in range(len(X))]
LINES = ["site,a,b,c", *(",".join([name, *map(str, row)]) for name, row in zip(NAMES, X.tolist(), strict=True))]
PLAIN = "\n".join(LINES) + "\n"
BARE = "".join(line.partition(",")[2] + "\n" for line in LINES[1:])


@pytest.fixture(params=["in one piece", "in blocks, with Arrow", "in blocks, with NumPy"])
def save(request, tmp_path, monkeypatch):
    if request.param != "in one piece":
        monkeypatch.setattr(reader, "HEAD_LINES", 20)
        monkeypatch.setattr(matrices, "CHUNK_CELLS", 40)
    if "NumPy" in request.param:
        monkeypatch.setattr(reader, "ARROW_WIDTH", 0)

    def save(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return save


def inserted(at, *lines):
    return "\n".join([*LINES[:at], *lines, *LINES[at:]]) + "\n"


def sum_of(rows):
    return "all," + ",".join(f"{total:.2f}" for total in rows.sum(axis=0))


def quoted(delimiter):
    return "\n".join('"' + line.replace(",", f'"{delimiter}', 1).replace(",", delimiter) for line in LINES)


SAVINGS = {
    "plain": PLAIN,
    "semicolons": PLAIN.replace(",", ";"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "tabs": PLAIN.replace(",", "\t"),
    "tabs and decimal commas": PLAIN.replace(",", "\t").replace(".", ","),
    "bars": PLAIN.replace(",", "|"),
    "runs of spaces": quoted("   ").replace("\n", " \n  "),
    "spaces and decimal commas": quoted(" ").replace(".", ","),
    "all quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in LINES),
    "quoted decimal commas": "\n".join('"' + line.replace(",", '","').replace(".", ",") + '"' for line in LINES),
    "padded": PLAIN.replace(",", " , "),
    "comma and tab": PLAIN.replace(",", ",\t"),
    "byte-order mark": "\ufeff" + PLAIN,
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "no last line end": PLAIN.rstrip(),
    "title": inserted(0, "Survey of 2020", ""),
    "padded title": inserted(0, "Survey,,,", "Rows,40,,", ",,,"),
    "separator line": inserted(0, "sep=,"),
    "comments": '# made by "hand, 1, 2\n' + inserted(30, "# checked, 1, 2, 3", "#again"),
    "empty rows": inserted(30, "", "  ", ",,,") + ",,,\n\n",
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "trailing separators below the header": LINES[0] + "\n" + ",\n".join(LINES[1:]) + ",\n",
    "short header": PLAIN.removeprefix("site,"),
}


@pytest.mark.filterwarnings("ignore::gpupca.io.errors.LeftOutWarning")
@pytest.mark.parametrize("saving", SAVINGS)
def test_savings_give_the_same_table(save, saving):
    found = scan(save(SAVINGS[saving]))
    assert found.shape == X.shape
    assert found.feature_names == ["a", "b", "c"]
    assert list(labels(found).values()) == [NAMES]
    assert_array_equal(values(found), X)


@pytest.mark.parametrize(("name", "library"), [("t.csv.gz", gzip), ("T.CSV.BZ2", bz2), ("t.txt.xz", lzma)])
def test_compressed(save, name, library):
    packed = library.compress(PLAIN.encode())
    assert_array_equal(read(save(packed, name)), X)
    with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
        read(save(packed[:-20], name))


def test_no_header(save):
    found = scan(save("Made on day 12\n" + BARE))
    assert found.feature_names is None
    assert "left out above the table: line 1" in found.summary()
    assert_array_equal(values(found), X)


def test_header_in_a_comment(tmp_path):
    np.savetxt(tmp_path / "t.txt", X, header="a b c")
    assert scan(tmp_path / "t.txt").feature_names == ["a", "b", "c"]


@pytest.mark.parametrize("label", ["NA", "#7", "1_2", "007", 'two\nlines, "quoted"', "=1+1", "Zoë"])
def test_labels_stay_as_written(save, label):
    cell = '"' + label.replace('"', '""') + '"' if "\n" in label else label
    found = scan(save(PLAIN.replace("site 33", cell)))
    assert labels(found)["site"] == [label if name == "site 33" else name for name in NAMES]
    assert_array_equal(values(found), X)


@pytest.mark.parametrize("gap", ["", "NA", "NaN", "#N/A", "null", "?"])
def test_missing_values(save, gap):
    matrix = read(save(inserted(31, f"x,{gap},2,{gap}", f"y,{gap},{gap},{gap}")))
    assert_array_equal(matrix, np.insert(X, 30, [[np.nan, 2, np.nan], [np.nan] * 3], axis=0))


@pytest.mark.parametrize("line", [2, 3, 35])
@pytest.mark.parametrize("word", ["oops", "#DIV/0!", "1_0", "12%", "TRUE"])
def test_a_stray_word_is_quoted_with_its_place(save, line, word):
    path = save(inserted(line - 1, f"x,1,{word},3"))
    with pytest.raises(ValueError, match=rf"line {line}, column 3 \(b\): '{word}' is not a number"):
        read(path)
    assert read(path, drop="b").shape == (41, 2)
    assert labels(scan(path, labels="b"))["b"][line - 2] == word


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (inserted(35, "x,1,2"), "line 36 .* has 3 cells, but the table has 4"),
        (inserted(35, "x,1,2,3,4"), "line 36 .* has 5 cells"),
        (PLAIN + "x,1", "line 42 .* has 2 cells"),
        (BARE + "#DIV/0!,1,2\n", "line 41, column 1: '#DIV/0!'"),
        ("oops,1,2\n" + BARE, "line 1, column 1: 'oops'"),
        ("1,2\n" + BARE, "line 1 has 2 names for 3 columns"),
        (BARE.replace("\n", ",x\n") + '1,2,3,"x\n4,5,6,y\n', "line 41: a quote opens"),
        ("a,b\n" + "ND,1\n" * 9 + "2.5,2\n3.5,3\n", "line 2, column 1 .*'ND'"),
        ("a;b\n8,217;1\n2,300;2\n", "'8,217' may mark decimals or thousands"),
        ("a;b\n8.217;1\n2.300;2\n", "'8.217' may mark decimals or thousands"),
        ("a,b\n8.217,1\n537,2\n", "'8.217' may mark decimals or thousands"),
        ("a,b,c\n" + BARE.replace(".", ","), "line 1 has 3 names for 6 columns"),
        ("site a b c\n" + PLAIN.partition("\n")[2].replace(",", " "), "4 names for 5 columns"),
        ("a,b\n1.5 kg,1\n2.5 kg,2\n", "'1.5 kg' is not a number"),
        ("a,b\n1.5±0.1,1\n2.5±0.2,2\n", "'1.5±0.1' is not a number"),
        (inserted(30, '",1,2,3', '",4,5,6'), "line 31: a quote opens, and takes in the numbers down to line 32"),
        (inserted(1, "", ",kg,m,s"), "two header rows"),
        ("land,2019,2020\nA,1500,3000\nB,2500,1000\nC,1700,900\n", "header=True or header=False"),
        ("gene,30,45,60\n" + PLAIN.partition("\n")[2], "header=True or header=False"),
        ("a\tb\n1,200\t1\n2,300\t2\n", "may mark decimals or thousands"),
        ("a;b\n1,5;2,5\n1.200;3,5\n4,5;1\n", "'1.200' is not a number.*decimal="),
        ("a,b\n" + BARE, "2 names for 3 columns"),
        ("x,7,2\n" + PLAIN.partition("\n")[2], "line 1 .* has 3 cells"),
        ("a;b;c\n1,5;2,5;1.5e+00\n3,5;1,5;2.5e+00\n", "'1.5e\\+00' is not a number"),
        ("a,b\n" + "0,1\n" * 5 + "one,2\ntwo,3\n", "line 7, column 1 .*'one'"),
        ("", "it is empty"),
        ("a,b,c\n", "no rows of numbers"),
        (PLAIN.replace("site 3", "Zoë").encode("cp1252"), "encoding="),
    ],
)
def test_faults_are_named(save, text, message):
    with pytest.raises(ValueError, match=message):
        read(save(text))


def test_an_extra_cell_is_found_wherever_a_block_starts(save):
    for line in range(25, 35):
        with pytest.raises(ValueError, match=f"line {line + 1} .* has 5 cells"):
            read(save(inserted(line, "x,1,2,3,NA")))


def test_another_encoding(save):
    assert_array_equal(read(save(PLAIN.encode("utf-16")), encoding="utf-16"), X)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (inserted(1, ",kg,m,s"), 2),
        (inserted(1, ",kg,,"), 2),
        (inserted(0, ",size,size,time"), 1),
        (PLAIN + "Total,,,\n", 42),
        (PLAIN + "Mean,50,50,50\n", 42),
        (inserted(1, "Total,9,9,9"), 2),
        (inserted(25, "Subtotal,9,9,9"), 26),
        (inserted(25, "North Total,9,9,9"), 26),
        (PLAIN + "Std. Dev.,20,20,20\n", 42),
        (inserted(1, sum_of(X)), 2),
        (inserted(6, sum_of(X[:5])), 7),
        (PLAIN + "all," + ",".join(f"{total:.1f}" for total in X.sum(axis=0)) + "\n\n", 42),
    ],
)
def test_units_and_totals_name_the_flag_that_settles_them(save, text, line):
    with pytest.raises(ValueError, match=f"skip={line}"):
        read(save(text))
    found = scan(save(text), skip=line)
    assert found.feature_names == ["a", "b", "c"]
    assert_array_equal(values(found), X)


def test_subtotals_are_named_together(save):
    path = save("\n".join([*LINES[:4], sum_of(X[:3]), *LINES[4:9], sum_of(X[3:8]), *LINES[9:]]))
    with pytest.raises(ValueError, match=r"skip=\[5, 11\]"):
        read(path)
    assert_array_equal(read(path, skip=[5, 11]), X)


@pytest.mark.parametrize(
    ("cells", "decimal", "numbers"),
    [
        (["8,217", "537"], ".", [8217, 537]),
        (["8,217", "537"], ",", [8.217, 537]),
        (["8.217", "537"], ",", [8217, 537]),
        (["1,447.5", "8,217"], None, [1447.5, 8217]),
        (["1.447,5", "8.217"], None, [1447.5, 8217]),
        (["1\xa0447,5", "\u22128 217"], None, [1447.5, -8217]),
        (["1'447.5", "8.217"], None, [1447.5, 8.217]),
    ],
)
def test_separators_of_thousands(save, cells, decimal, numbers):
    path = save("a;b\n" + "".join(f"{cell};1\n" for cell in cells) * 15)
    assert read(path, decimal=decimal)[:, 0].tolist() == numbers * 15


def test_identifiers_are_labels(save):
    found = scan(save("sample_id,PatientID,date,lipid,RAPID\n1,7,45301,2.5,1\n2,9,45302,3.5,0\n"))
    assert found.feature_names == ["lipid", "RAPID"]


def test_what_only_looks_like_totals(save):
    assert len(read(save(PLAIN + "Total,1,2,3\n"), keep_totals=True)) == 41
    assert len(read(save(inserted(9, "Total protein,1,2,3", "SD,3,1,2")))) == 42
    assert len(read(save("a,b\n1,0\n0,1\n1,1\n2,2\n0,0\n"))) == 5
    assert len(read(save(PLAIN + "average,1,2,3\naverage,3,1,2\n"))) == 42


@pytest.mark.parametrize("top", ["2019,2020,2021", "0,1,2", "9071,3310,5502"])
def test_a_doubtful_header_of_numbers_is_asked_about(save, top):
    path = save(f"{top}\n{BARE}")
    with pytest.raises(ValueError, match="header=True or header=False"):
        scan(path)
    assert scan(path, header=True).feature_names == top.split(",")
    assert_array_equal(read(path, header=True), X)
    assert_array_equal(read(path, header=False)[1:], X)


def test_wavelengths_are_a_header(tmp_path):
    spectra = np.random.default_rng(1).random((6, 30))
    np.savetxt(tmp_path / "t.csv", np.vstack([np.arange(400, 460, 2), spectra]), delimiter=",", fmt="%.17g")
    assert_array_equal(read(tmp_path / "t.csv"), spectra)
    assert_array_equal(read(tmp_path / "t.csv", columns="402-406"), spectra[:, 1:4])
    with pytest.raises(ValueError, match="no column '3'"):
        scan(tmp_path / "t.csv", drop="3")


def test_pandas_defaults(tmp_path):
    import pandas as pd

    pd.DataFrame(X).to_csv(tmp_path / "t.csv")
    assert_array_equal(read(tmp_path / "t.csv"), X)
    pd.read_csv(tmp_path / "t.csv").to_csv(tmp_path / "again.csv")
    assert_array_equal(read(tmp_path / "again.csv"), X)


def test_unnamed_row_numbers_are_labels_wherever_they_stand(save):
    numbered = "".join(f"{line},{row}\n" for row, line in enumerate(BARE.splitlines(), 1))
    assert_array_equal(read(save('a,b,c,""\n' + numbered)), X)


def test_very_wide(tmp_path):
    wide = np.random.default_rng(2).integers(0, 3, (9, 60_000))
    np.savetxt(
        tmp_path / "t.csv", wide, delimiter=",", fmt="%d", header=",".join(f"s{i}" for i in range(60_000)), comments=""
    )
    assert_array_equal(read(tmp_path / "t.csv"), wide)


@pytest.mark.parametrize("unit", [1e-9, 1e-15, 1e-19, 1e-40, 1e25])
@pytest.mark.parametrize("delimiter", [",", " ", "   "])
def test_numbers_are_read_to_the_last_bit(save, unit, delimiter):
    numbers = (np.random.default_rng(3).random((40, 3)) + 0.5) * unit
    text = "".join(delimiter.join(map(np.format_float_positional, row)) + "\n" for row in numbers)
    assert_array_equal(read(save(text)), numbers)


@pytest.mark.parametrize("at", [0, 5, 30, 40])
@pytest.mark.parametrize("row", ["#N/A,#N/A,#N/A", "#N/A,,", "NA,NA,NA"])
@pytest.mark.parametrize("header", [[], ["a,b,c"]])
def test_a_row_of_missing_values_keeps_its_place(save, at, row, header):
    lines = BARE.splitlines()
    found = scan(save("\n".join([*header, *lines[:at], row, *lines[at:]])))
    assert_array_equal(values(found), np.insert(X, at, np.nan, axis=0))
    assert not found.left_out


@pytest.mark.parametrize("label", ["# {}", "# of {}", "#{}"])
@pytest.mark.parametrize("every", [1, 7])
def test_a_number_sign_starts_a_label(save, label, every):
    names = [name if i % every else label.format(i) for i, name in enumerate(NAMES)]
    rows = [f"{name},{line}" for name, line in zip(names, BARE.splitlines(), strict=True)]
    found = scan(save("\n".join([LINES[0], *rows, f"{label.format(40)},,,"])))
    assert_array_equal(values(found), np.vstack([X, [np.nan] * 3]))
    assert labels(found)["site"][:40] == names


@pytest.mark.parametrize("at", [1, 9, 35, 41])
@pytest.mark.parametrize("row", [",,,", "# site 9,1.5,2.5,3.5"])
def test_a_row_that_is_left_out_is_counted(save, at, row):
    path = save(inserted(at, row, row))
    counted = f"left out 2 empty or commented rows: lines {at + 1}, {at + 2}"
    with pytest.warns(LeftOutWarning, match=counted):
        assert_array_equal(read(path), X)
    found = scan(path)
    assert found.shape == X.shape
    assert counted in found.summary()


@pytest.mark.filterwarnings("error")
def test_other_lines_that_are_left_out_are_counted_with_no_warning(save):
    found = scan(save(inserted(30, "", "# 3 more, as of 2020", "x,1,2,3")), skip=33)
    assert_array_equal(values(found), X)
    assert "left out 3 blank, comment or skipped lines: lines 31, 32, 33" in found.summary()


@pytest.mark.filterwarnings("ignore::gpupca.io.errors.LeftOutWarning")
def test_a_row_of_numbers_can_be_commented_out(save):
    assert_array_equal(read(save("a,b,c\n# 1,2,3\n" + BARE + "# 4,5,6\n")), X)


@pytest.mark.parametrize("rows", [[0], [33], range(40)])
@pytest.mark.parametrize("cell", ["word " * 40_000, "a line\n" * 3_000, "note\n# step", "a\n#b\n\nc\n"], ids=len)
def test_long_cells_and_cells_of_many_lines(save, rows, cell):
    names = [f"{cell}{i}." if i in rows else name for i, name in enumerate(NAMES)]
    lines = [f'"{name}",{line}' for name, line in zip(names, BARE.splitlines(), strict=True)]
    found = scan(save("\n".join([LINES[0], *lines])))
    assert_array_equal(values(found), X)
    assert labels(found)["site"] == names


def test_a_comma_in_each_number_is_not_taken_for_row_names(save):
    path = save("city,people,area\n" + "".join(f"c{i},{1_017 * i + 5_000:,},{i % 7}\n" for i in range(30)))
    with pytest.raises(ValueError, match="3 names for 4 columns, and 5,000 may be one number"):
        scan(path)
    assert read(path, header=True)[0].tolist() == [5, 0, 0]


@pytest.mark.parametrize("mark", ["-", "ND", "n.a."])
def test_a_column_whose_numbers_start_late_is_no_label(save, mark):
    path = save("a,b\n" + "".join(f"{i % 7},{mark if i < 25 else i}\n" for i in range(40)))
    with pytest.raises(ValueError, match=rf"line 2, column 2 \(b\): '{mark}' is not a number"):
        read(path)


def test_transposed(save):
    found = scan(save(PLAIN), transpose=True, drop="b")
    assert (found.feature_names, labels(found)) == (NAMES, {"sample": ["a", "c"]})
    assert_array_equal(values(found, NAMES[::-1]), X[::-1, [0, 2]].T)
