"""Inputs that an error estimate can miss: long sums, rows that go quiet, plateaus and gaps in constant columns."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

from gpupca import PCA, PrecisionError
from gpupca.sources.base import BlockReader
from tests.truth import assert_promise, known


@pytest.mark.parametrize("solver", ["auto", "gram", "full", "krylov"])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, sp.csc_array, lambda X: iter(np.array_split(X, 3))])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_constant_column_with_gaps_gives_no_component(device, solver, form, weighted):
    live, weights = known(400, [3, 2, 1], 3), np.linspace(0.3, 2, 400) if weighted else None
    X = np.c_[live, np.tile([7.3, 0.1, -1e9 / 3], (400, 1))]
    X[::7, 3:] = np.nan
    pca = PCA(scale=True, missing="mean", svd_solver=solver, device=device, memory="30MB").fit(form(X), None, weights)
    covariance = np.cov(live.T, aweights=weights)
    expected = np.linalg.eigvalsh(covariance / np.sqrt(np.outer(*[covariance.diagonal()] * 2)))[::-1]
    assert_allclose(pca.explained_variance_, [*expected, 0, 0, 0], rtol=1e-8)


def test_gaps_add_no_variance_to_a_column_that_hardly_varies(device):
    steps = np.random.default_rng(0).integers(-3, 4, 100_000) * 2.0**-20
    column = np.where(np.arange(100_000) % 2, 1e9 / 3 + steps, np.nan)
    pca = PCA(missing="mean", device=device, memory="1MB").fit(column[:, None])
    assert_allclose(pca.explained_variance_, steps[1::2].var() / 2, rtol=1e-3)


@pytest.mark.parametrize("seed", [15, 16, 17])
def test_rows_that_go_quiet_after_the_first_block(seed):
    random, d, block = np.random.default_rng(seed), 48, 2**19 // 48
    signal = random.standard_normal((2, d))
    X = np.repeat(0.4 * random.standard_normal((2, 2)) @ signal, 16 * block, axis=0).astype(np.float32)
    X[:block] = random.standard_normal((block, 2)) @ signal + random.standard_normal((block, d)) * 0.65
    with threadpool_limits(1):  # Each thread audits its own first block.
        pca = PCA(device="cpu").fit(X)
    centred = X - X.mean(axis=0, dtype=float)
    values, vectors = np.linalg.eigh(centred.T @ centred / (len(X) - 1))
    deviations, cosines = values[::-1] ** 0.5, pca.model_.components @ vectors[:, ::-1]
    mixing = np.linalg.norm(cosines * np.minimum(abs(deviations - deviations[:, None]), deviations[:, None]), axis=1)
    assert (np.maximum(mixing, abs(pca.model_.component_std - deviations)) <= 1e-4 * deviations).all()


@pytest.mark.parametrize(("dtype", "gap", "tol"), [("f4", 3e-4, 1e-4), ("f4", 6e-4, 1e-4), ("f8", 3e-8, 1e-8)])
@pytest.mark.parametrize("above", [0, 2])
def test_krylov_finds_a_pair_just_above_a_plateau(device, dtype, gap, tol, above):
    values = np.r_[[2] * above, 1 + gap, np.ones(10_000), np.random.default_rng(0).random(2000) / 2].astype(dtype)
    pca = PCA(above + 1, center=False, device=device).fit(sp.diags_array(values).tocsr())
    assert pca.report_.solver == "krylov"
    assert_allclose(pca.singular_values_, values[: above + 1], rtol=tol)


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_long_sparse_sums(device, form):
    n, random = 1_000_000, np.random.default_rng(0)
    rows = [np.unique(random.integers(0, n, int(0.6 * n / (1 + column) ** 1.3) + 1)) for column in range(300)]
    starts = np.cumsum([0, *map(len, rows)])
    X = sp.csc_array((np.ones(starts[-1], np.float32), np.concatenate(rows), starts), (n, 300)).asformat(form)
    wide = X.astype(float)
    mean = wide.sum(axis=0) / n
    exact = np.linalg.eigvalsh((wide.T @ wide).toarray() - n * np.outer(mean, mean))[:-4:-1] / (n - 1)
    with threadpool_limits(1):
        pca = PCA(3, svd_solver="krylov", device=device).fit(X)
    assert abs(np.sqrt(pca.model_.variances / exact) - 1).max() < pca.report_.error_estimate < 1e-4


def test_scores_of_long_sparse_rows(device):
    X = sp.csr_array(np.float32([[0.3], [0], [0.7], [0]]) * np.ones(400_000, np.float32))
    expected = (np.float32([0.3, 0, 0.7, 0]) - 0.25) * 400_000**0.5
    assert_allclose(PCA(1, device=device).fit_transform(X)[:, 0], expected, rtol=1e-5)


@pytest.mark.parametrize("at", [0, 1, 2])
@pytest.mark.parametrize("scale", [False, True])
def test_a_stream_with_one_tiny_batch(device, at, scale):
    chunks = [known(3000, [3, 2, 1], 3, seed) * (1e-170 if seed == at else 1) for seed in range(3)]
    pca = PCA(scale=scale, device=device, memory="200KB").fit(iter(chunks))
    assert_promise(pca, np.vstack(chunks), scale=scale)


def test_a_stream_that_is_all_tiny_is_refused(device):
    with pytest.raises(ValueError, match="too small"):
        PCA(device=device, memory="200KB").fit(iter([known(3000, [3, 2, 1], 3) * 1e-170] * 3))


def test_a_fraction_out_of_reach_is_refused_within_a_few_passes(device, monkeypatch):
    X, passes, fold = sp.random_array((5000, 5000), density=0.005, format="csr", rng=0), [], BlockReader.begin_pass
    monkeypatch.setattr(BlockReader, "begin_pass", lambda *args: passes.append(1) or fold(*args))
    with pytest.raises(PrecisionError, match=r"95% .* about 1,\d+ components or more.* hold \d\.\d%.*n_components=50"):
        PCA(0.95, memory="256MB", device=device).fit(X)
    assert 0 < len(passes) < 12


def test_a_fraction_in_reach_is_not_refused(device):
    values = np.arange(1, 20_001) ** -0.7
    pca = PCA(0.9, center=False, memory="256MB", device=device).fit(sp.diags_array(values).tocsr())
    assert pca.n_components_ == 1 + np.searchsorted(np.cumsum(values**2), 0.9 * (values**2).sum())
