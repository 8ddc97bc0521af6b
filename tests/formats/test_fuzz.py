"""Damaged tables give a result or a clear error, and the same one however they are read."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpupca.io import matrices, scan
from gpupca.io.csv import reader
from gpupca.io.errors import ReadError
from tests.formats.reading import labels, values

CELLS = ["", " ", "NA", "nan", "inf", "1e999", "9" * 400, "0x1F", "1_0", "1,5", "1.200", "1 200", "\u22123", "\u0663"]
CELLS += ["x", "True", "Total", "id", "#", "# a", '"', '""', '"a\nb"', ' "1"', '"1" ', "\0", "\x0c", "\xa0", "\u2028"]
CELLS += [",", ";", "\t", "|", "\n", "\r", "\ufeff", "-", "1e", "+1", "1d3", "12%", "2020"]


def damaged_table(seed):
    rng = random.Random(seed)
    width, digits = rng.choice([1, 2, 3, 9]), rng.choice([None, 1, 3])
    rows = [[str(round(rng.gauss(5, 30), digits)) for _ in range(width)] for _ in range(rng.choice([1, 2, 5, 30, 30]))]
    if rng.random() < 0.6:
        at = rng.choice([0, 0, width])
        rows = [[*row[:at], f"s{i}", *row[at:]] for i, row in enumerate(rows)]
    rows[:0] = [[f"c{j}" for j in range(len(rows[0]) - (rng.random() < 0.2))]] * (rng.random() < 0.7)
    for _ in range(rng.choice([0, 1, 1, 2, 8])):
        row, cell = rng.choice(rows), rng.choice(CELLS)
        at = rng.randrange(len(row) + 1)
        match rng.randrange(6):
            case 0:
                rows.insert(rng.randrange(len(rows) + 1), [cell] * rng.choice([1, len(row)]))
            case 1:
                for other in rows:
                    other[at : at + rng.randrange(2)] = [cell]
            case _:
                row[at : at + rng.choice([0, 1, 1, 1, 2])] = [cell]
    delimiter = rng.choice(",,;\t| ")
    text = "\n".join(map(delimiter.join, rows)) + rng.choice(["", "\n", "\n\n"])
    choices = {"header": rng.random() < 0.5, "delimiter": delimiter, "decimal": rng.choice(".,"), "transpose": True}
    choices |= {"skip": rng.randint(1, 3), "keep_totals": True, "labels": 0, "drop": -1}
    options = {name: value for name, value in choices.items() if rng.random() < 0.1}
    return text.replace(".", ",") if rng.random() < 0.1 else text, options


def outcome(path, options):
    try:
        found = scan(path, **options)
        matrix, tags = values(found), labels(found)
    except ReadError as error:
        assert error.__cause__ is None and path.name in str(error)  # a message of ours, not a wrapped accident
        return None
    assert matrix.shape == found.shape and all(len(column) == len(matrix) for column in tags.values())
    return matrix, tags, found.left_out


def check_table(path, seed):
    """Whether the table could be read."""
    text, options = damaged_table(seed)
    path.write_bytes(text.encode())
    outcome(path, options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "HEAD_LINES", 8)
        patch.setattr(matrices, "CHUNK_CELLS", 40)
        with_arrow = outcome(path, options)
        patch.setattr(reader, "ARROW_WIDTH", 0)
        with_numpy = outcome(path, options)
        patch.setattr(reader.TextTable, "_is_plain", lambda *_: False)
        plain = outcome(path, options)
    for quick in with_arrow, with_numpy:
        assert (quick is None) == (plain is None)
        if plain is not None:
            assert_array_equal(quick[0], plain[0])
            assert quick[1:] == plain[1:]
    return plain is not None


def test_a_byte_order_mark_that_starts_a_block_is_no_gap(tmp_path):
    assert not check_table(tmp_path / "t.csv", 101221)


@pytest.mark.filterwarnings("error")
def test_infinities_in_the_head(tmp_path):
    (tmp_path / "t.csv").write_text("a,,c\ninf,inf,inf\n5,29,-64\n")
    assert scan(tmp_path / "t.csv").shape == (2, 3)


@pytest.mark.filterwarnings("ignore::gpupca.io.errors.LeftOutWarning")
def test_damaged_tables(tmp_path):
    assert 0.2 < np.mean([check_table(tmp_path / "t.csv", seed) for seed in range(200)]) < 0.8
