"""The known faults, bad input and the memory bound, crossed with every container."""

from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import BadValue
from tests.containers import CONTAINERS, Container, but, need
from tests.truth import known, peak_of, promise_used

X = known(140, [3, 2, 1], 3)


@pytest.fixture(scope="module")
def cluster():
    with need("gpupca.cli.cluster").local_cluster(1, 1) as cluster:
        yield cluster


@pytest.fixture(params=CONTAINERS)
def held(request, tmp_path_factory):
    with ExitStack() as files:
        if "cluster" in request.param:
            files.enter_context(request.getfixturevalue("cluster").get_client())
        elif "dask" in request.param:  # `memory` is for each task.
            files.enter_context(need("dask").config.set(scheduler="sync"))
        yield Container(request.param, lambda: tmp_path_factory.mktemp("held"), files.enter_context)


def only(names):
    return pytest.mark.parametrize("held", names, indirect=True)


def exact_scores(X, held, pca):
    return (X - X.mean(axis=0)) @ held.own(pca.components_).T


@pytest.mark.parametrize(("offset", "dtype"), [(1e4, np.float32), (1.7e9, np.float64)])
def test_large_mean(held, offset, dtype):
    stored = (X + offset).astype(dtype)
    pca = held.fit(stored)
    assert promise_used(held.own(pca.components_), held.own(pca.explained_variance_), stored) <= 1
    assert_allclose(held.own(pca.transform(held(stored))), exact_scores(stored.astype(float), held, pca), atol=1e-4)


def test_integer_wrap(held):
    pca = held.fit(np.tile(np.int8([[100, -100], [-100, 100]]), (50, 1)))
    assert_allclose(held.own(pca.explained_variance_), [20202.02, 0], rtol=1e-6)


def test_whitened_nulls(held):
    low = known(140, [3, 2, 1], 6)
    scores = held.own(held.fit(low, whiten=True).transform(held(low + 1e-6)))
    assert_allclose(scores.std(axis=0, ddof=1), [1, 1, 1, 0, 0, 0])


def test_integers_too_long_for_float64_are_kept_or_refused(held):
    steps = np.rint(X * 300).astype(np.int64)
    steps -= steps.sum(axis=0) // len(steps)  # The model's mean is a float64, which can then be nearly exact.
    times = steps + 1_700_000_000_000_000_000
    if held.name.endswith(("csr", "csc", "objects", "masked dataset", "netcdf", "masked dask", "nullable dask")):
        with pytest.raises(ValueError, match="Column 0 holds integers"):
            held.fit(times)
        return
    pca = held.fit(times)
    assert_allclose(held.own(pca.explained_variance_), np.linalg.eigvalsh(np.cov(steps.T))[::-1], rtol=1e-8)
    assert_allclose(held.own(pca.transform(held(times))), exact_scores(steps, held, pca), atol=2)


@pytest.mark.parametrize("missing", ["mean", "drop"])
def test_gaps(held, missing):
    holed = X.copy()
    holed[[3, 77], [2, 0]] = np.nan
    mended = np.where(np.isnan(holed), np.nanmean(holed, axis=0), holed) if missing == "mean" else holed
    complete = mended[~np.isnan(mended).any(axis=1)]
    pca = held.fit(holed, missing=missing)
    assert_allclose(held.own(pca.explained_variance_), np.linalg.eigvalsh(np.cov(complete.T))[::-1])
    expected = (mended - complete.mean(axis=0)) @ held.own(pca.components_).T
    assert_allclose(held.own(pca.transform(held(holed))), expected, atol=1e-9)


def test_a_constant_column_with_gaps_gives_no_component(held):
    holed = np.c_[X, np.full(len(X), 7.3)]
    holed[::7, 3] = np.nan
    variances = held.own(held.fit(holed, scale=True, missing="mean").explained_variance_)
    assert_allclose(variances, [*np.linalg.eigvalsh(np.corrcoef(X.T))[::-1], 0])


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_bad_value_is_named_with_its_place(held, value, name):
    bad = X.copy()
    bad[[111, 130], [2, 0]] = value
    with pytest.raises(BadValue, match=f"{name} at row 111, column 2"):
        held.fit(bad)
    with pytest.raises(BadValue, match=f"{name} at row 111, column 2"):
        held.own(held.fit(X).transform(held(bad)))


def test_a_wrong_width(held):
    with pytest.raises(ValueError, match=r"2 features|rows, 2\)|c2"):
        held.fit(X).transform(held(X[:, :2]))


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_scores_beyond_float32_are_right_or_refused(held, missing):
    small, huge = (X / 100).astype(np.float32), np.full((7, 3), -3e38, np.float32)
    pca = held.fit(small, scale=True, missing=missing)
    if held.name.endswith(("lists", "objects", "nullable dask")):  # These are float64.
        expected = huge / small.std(axis=0, ddof=1, dtype=float) @ held.own(pca.components_).T
        assert_allclose(held.own(pca.transform(held(huge))), expected, rtol=1e-6)
        return
    with pytest.raises(ValueError, match="overflow float32"):
        held.own(pca.transform(held(huge)))


# Python's objects are converted whole, as is each chunk of a Dask array, and tall CSC must be turned.
# A cluster's memory is its workers', which tests/distributed measures.
@only(but("lists", "objects", "rows", "masked dask", "nullable dask", "dask frame", "csc", "cluster"))
def test_memory(held):
    tall, memory = np.tile(known(1000, [9, 7, 5, 3], 16), (120, 1)), 4e6
    tall[5, 5] = np.nan
    pca, data, again = held.estimator(4, missing="mean", memory=memory, device="cpu"), held(tall), held(tall)
    assert peak_of(lambda: pca.fit(data))[1] < memory
    assert_allclose(held.own(pca.explained_variance_), [81, 49, 25, 9], rtol=2e-3)
    scores, peak = peak_of(lambda: pca.transform(again))
    assert peak < memory + held.own(scores).nbytes
