"""partial_fit states that are built apart, and merged."""

import pickle

import numpy as np
import pandas as pd
import pytest

from gpupca import PCA, IncrementalPCA
from tests.truth import assert_promise, known

X = known(2000, 2.0 ** -np.arange(6), 8) + 1000


def part(rows, k=3, weights=None, **options):
    """As it arrives from another process."""
    return pickle.loads(pickle.dumps(PCA(k, **options).partial_fit(rows, sample_weight=weights)))


def merged(parts):
    return parts[0].merge(*parts[1:])


def test_parts_from_other_processes_equal_one_fit(client):
    parts = client.gather(client.map(lambda rows: PCA(3).partial_fit(rows), np.split(X, [1, 700]), pure=False))
    pca, single = PCA(3).merge(*parts), PCA(3).fit(X)
    assert_promise(pca, X)
    assert (pca.n_samples_, parts[1].n_samples_) == (2000, 699)
    np.testing.assert_allclose(pca.components_, single.components_, atol=1e-8)
    np.testing.assert_allclose(pca.mean_, X.mean(axis=0), rtol=1e-14)


@pytest.mark.parametrize("k", [3, 0.9, None])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}, {"svd_solver": "gram"}])
def test_options_and_weights(k, options):
    rows, weights = X[:300].astype(np.float32), np.append(np.ones(100), np.linspace(0, 3, 200))
    pca = merged([part(rows[:100], k, **options), part(rows[100:], k, weights[100:], **options)])
    assert_promise(pca, rows, weights=weights, **{name: options[name] for name in options if name != "svd_solver"})
    assert pca.n_samples_ == pytest.approx(weights.sum())


def test_missing_values_are_filled_with_the_mean_of_all_parts():
    holed = X.copy()
    holed[:1000, 0] = np.nan
    pca = merged([part(rows, missing="mean") for rows in np.split(holed, 2)])
    assert_promise(pca, np.where(np.isnan(holed), X[1000:, 0].mean(), holed))


@pytest.mark.parametrize("order", [1, -1])
def test_a_part_that_keeps_its_rows_merges_with_one_that_does_not(order):
    wide = known(120, [3, 2, 1], 50)
    parts = [part(wide[:50], memory="600KB"), part(wide[50:])]
    assert [estimator._fitted.rows.keeps_rows for estimator in parts] == [True, False]
    assert_promise(PCA(3).merge(*parts[::order]), wide)


@pytest.mark.parametrize("order", [1, -1])
def test_float32_and_float64_parts_keep_the_looser_promise(order):
    rows = X.astype(np.float32)
    assert_promise(merged([part(rows[:1000]), part(rows[1000:].astype(float))][::order]), rows)


@pytest.mark.parametrize("weak", [0.5, 0.3, 0.2, 0.01])
@pytest.mark.parametrize("alike", [True, False])
def test_many_parts_do_not_overspend_the_error_budget(weak, alike):
    """All share one strong axis. The weak one is the same in all, or is each part's own: the worst case."""
    random = np.random.default_rng(0)
    components = np.linalg.qr(random.standard_normal((48, 48)))[0]
    parts = [
        random.standard_normal((200, 2)) * [1, weak] @ components[[0, 1 if alike else own]] for own in range(1, 48)
    ]
    parts = [rows.astype(np.float32) for rows in parts]
    assert_promise(merged([part(rows, 2) for rows in parts]), np.vstack(parts))


def test_means_far_apart_and_more_rows_afterwards():
    rows = (X - 1000 + np.repeat([0, 1e5, 0, -1e4], 500)[:, None]).astype(np.float32)
    pca = IncrementalPCA(3).fit(rows[:500]).merge(IncrementalPCA(3), part(rows[500:1000]), part(rows[1000:1500]))
    assert_promise(pca.partial_fit(rows[1500:]), rows)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (part(X, 2), "n_components has changed from 2 to 3 between the estimators"),
        (part(X[:, :5]), "8 features and another 5"),
        (part(pd.DataFrame(X, columns=list("hgfedcba"))), "same names in the same order"),
        (PCA(3).fit(X), "cannot use a model from PCA.fit"),
    ],
)
def test_unlike_parts_are_refused_and_nothing_is_lost(other, words):
    pca = part(pd.DataFrame(X, columns=list("abcdefgh")))
    with pytest.raises(ValueError, match=words):
        pca.merge(pca, other)
    assert pca.n_samples_ == 2000
