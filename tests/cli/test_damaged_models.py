"""A model file with any part changed is either a working model or refused by name."""

import io
import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import gpupca
from gpupca.cli import main

SAVED = Path(__file__).parents[1] / "models"
VALUES = [None, True, False, 0, -1, 1, 0.5, 10**400, 1e308, float("nan"), float("inf"), "", "no", "zca", "int8", "O"]
VALUES += [[], {}, [1, 2, 3, 4], [[]] * 4, "abcd", {"a": 1}, "\ud800", ["\ud800"] * 4]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def claim(shape, kind="<f8"):
    header = {"descr": kind, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue() + bytes(64)


def resave(source, target, members=None, **settings):
    with np.load(source) as stored:
        entries = {name: npy(array) for name, array in stored.items()}
        entries["settings"] = npy(np.bytes_(json.dumps(json.loads(stored["settings"].item()) | settings)))
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (entries | (members or {})).items():
            if content is not None:
                archive.writestr(f"{name}.npy", content)


def damage(source, target, seed):
    rng = random.Random(seed)
    with np.load(source) as stored:
        settings, name = json.loads(stored["settings"].item()), rng.choice(stored.files)
        array = stored[name]
    if (way := rng.randrange(8)) < 3:
        place = rng.choice([settings, settings, settings["report"], settings["parameters"] or settings])
        place[rng.choice([*place, "other"])] = rng.choice(VALUES)
        return resave(source, target, **settings)
    if way == 3:
        content = bytearray(source.read_bytes())
        content[rng.randrange(len(content))] = rng.randrange(256)
        return target.write_bytes(content[: rng.choice([None, None, rng.randrange(len(content))])])
    if way == 4 or array.dtype.kind != "f":
        shape = rng.choice([(10**15,), (10**5, 10**4), (0, 10**15), (-1,), (2**63,), ()])
        odd = [None, b"", claim(shape, rng.choice(["<f8", "|S0", "|S2000000000", "|O"])), npy(np.bytes_("[" * 10**5))]
        return resave(source, target, {name: rng.choice(odd)})
    changed = [array * factor for factor in (0, -1, 1e-320, 1e200, np.nan)] if array.itemsize == 8 else [-array]
    changed += [array.astype(kind) for kind in ("f2", "f4", ">f8", "g", "c16", "i8", "O", "U9")]
    return resave(source, target, {name: npy(rng.choice([*changed, array.T, array[:0], array[::-1], array[None]]))})


def check_model(source, target, seed):
    """Whether the damaged file was loaded."""
    damage(source, target, seed)
    shown = [
        CliRunner().invoke(main, ["info", str(target), *flag], catch_exceptions=False) for flag in ([], ["--json"])
    ]
    try:
        pca = gpupca.load(target)
    except ValueError as error:
        if "gpupca_version" not in str(error):  # Without that entry, `info` takes it for data.
            assert all(result.exit_code == 1 and target.name in result.stderr for result in shown)
        assert target.name in str(error)
        return False
    assert not any(result.exit_code for result in shown)
    json.loads(shown[1].stdout, parse_constant=pytest.fail)
    assert (pca.explained_variance_ >= 0).all() and 0 <= pca.explained_variance_ratio_.sum() < 1.0001
    assert pca.n_samples_ > 1 and repr(pca)
    return True


@pytest.fixture(params=[1, 2])
def saved(request):
    """A fixed file, so that each seed damages the same bytes in every run."""
    return SAVED / f"format-{request.param}.npz"


def test_random_damage(saved, tmp_path):
    assert 0.1 < np.mean([check_model(saved, tmp_path / "bad.npz", seed) for seed in range(200)]) < 0.6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"center": "no"}, "center"),
        ({"whiten": "no"}, "whiten"),
        ({"missing": "guess"}, "missing"),
        ({"dtype": "int8"}, "dtype"),
        ({"count": -3}, "count"),
        ({"feature_names": "abcd"}, "feature names"),
        ({"members": {"scale": npy(np.zeros(4))}}, "scale"),
        ({"members": {"deviations": npy(-np.ones(2))}}, "deviations"),
        ({"members": {"axes": npy(np.ones((2, 4)))}}, "axes"),
        ({"effective_rows": 0}, "effective_rows"),
        ({"members": {"discarded_variances": npy(np.array([0.1, -0.1]))}}, "discarded_variances"),
        ({"members": {"discarded_variances": npy(np.ones(3))}}, "discarded_variances"),
        ({"members": {"axes": claim((10**9, 10**9))}}, "damaged"),
    ],
)
def test_what_would_give_wrong_scores_is_refused(saved, tmp_path, change, message):
    resave(saved, tmp_path / "bad.npz", **change)
    with pytest.raises(ValueError, match=message):
        gpupca.load(tmp_path / "bad.npz")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"center": "no"}, "center"),
        ({"dtype": "int8"}, "dtype"),
        ({"tol": -1}, "tol"),
        ({"parameters": {"scale": True}, "members": {"scale": npy(-np.ones((2, 4)))}}, "scale is not positive"),
        ({"members": {"deviations": npy(-np.ones((2, 2)))}}, "deviations"),
        ({"members": {"axes": npy(np.ones((2, 2, 4)))}}, "unit length"),
        ({"members": {"count": npy(np.zeros(2))}}, "count"),
        ({"members": {"components": npy(np.array([2, 3]))}}, "components"),
    ],
)
def test_a_batch_is_refused_as_one_model_is(version, tmp_path, change, message):
    resave(SAVED / f"batch-format-{version}.npz", tmp_path / "bad.npz", **change)
    with pytest.raises(ValueError, match=rf"bad\.npz.*damaged \(.*{message}"):
        gpupca.load(tmp_path / "bad.npz")


@pytest.mark.parametrize("name", ["format-2.npz", "batch-format-2.npz"])
@pytest.mark.parametrize("change", [{"novelty": True}, {"members": {"novelty": npy(np.ones(4))}}])
def test_an_unknown_key_is_refused(name, change, tmp_path):
    resave(SAVED / name, tmp_path / "new.npz", **change)
    with pytest.raises(ValueError, match=r"new\.npz has the key 'novelty'.*Upgrade"):
        gpupca.load(tmp_path / "new.npz")


def test_an_archive_that_unpacks_to_far_more_than_its_size_is_refused(saved, tmp_path):
    resave(saved, tmp_path / "bad.npz", {"mean": npy(np.zeros(2**23 + 2**20))})
    with pytest.raises(ValueError, match="unpacks to"):
        gpupca.load(tmp_path / "bad.npz")
