"""The accuracy promise, on random cases and on real matrices."""

import json

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupca import PCA, BudgetError
from tests.random_cases import random_case
from tests.truth import assert_promise, data_file, known

SOLVERS = ["auto", "covariance_eigh", "gram", "full", "krylov"]
REAL = [
    "hald.npy", "usarrests.npy", "wine.npy", "gasoline_nir.npy", "nci60.npz", "tep_train.npy",
    "tep_test_fault00.npy", "tep_test_fault04.npy", "minilm_sentences.npy", "patches12.npz",
]  # fmt: skip


def real(name):
    stored = np.load(data_file(f"matrices/{name}"))
    return stored["X"] if name.endswith(".npz") else stored


@settings(max_examples=60)
@given(
    n=st.integers(2, 300),
    d=st.integers(1, 120),
    dtype=st.sampled_from(["f2", "f4", "f8", "u1", "i2", "i4", "i8", "?"]),
    decades=st.floats(0, 13),
    offset=st.sampled_from([0, 1, 1e2, 1e4]),
    column_decades=st.sampled_from([0, 1, 4]),
    share_of_k=st.floats(0, 1),
    solver=st.sampled_from(SOLVERS),
    memory=st.sampled_from([None, "8MB"]),
)
def test_any_shape_type_offset_and_conditioning(
    device, n, d, dtype, decades, offset, column_decades, share_of_k, solver, memory
):
    X = known(n, np.logspace(0, -decades, min(n - 1, d)), d) * np.logspace(0, -column_decades, d)
    X *= {"f2": 1, "f4": 1, "f8": 1, "u1": 120, "i2": 2e4, "i4": 1e9, "i8": 1e12, "?": 1}[dtype] / abs(X).max()
    X = X > 0 if dtype == "?" else (X + (125 if dtype == "u1" else offset)).astype(dtype)
    k = max(round(share_of_k * min(n, d)), 1)
    assert_promise(PCA(k, svd_solver=solver, memory=memory, device=device).fit(X), X)


def test_random_routes_sources_and_options(device):
    checked = 0
    for seed in range(120):
        case = random_case(seed)
        try:
            assert case.promise_used(device) <= 1, case
            checked += 1
        except BudgetError:
            continue
    assert checked > 90


@pytest.mark.parametrize("solver", SOLVERS[1:])
@pytest.mark.parametrize("memory", ["400KB", "1MB", None])
@pytest.mark.parametrize("shape", [(3001, 37), (37, 3001)])
def test_block_size_changes_nothing(device, solver, memory, shape):
    if solver == ("gram" if shape[0] > shape[1] else "covariance_eigh"):
        solver = "auto"
    X = (known(shape[0], np.linspace(5, 1, 30), shape[1]) + 50).astype(np.float32)
    assert_promise(PCA(4, svd_solver=solver, memory=memory, device=device).fit(X), X)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("dtype", [None, np.float32])
def test_real_matrices_with_every_component(device, name, dtype):
    X = real(name)[:6000]
    X = X.astype(dtype or X.dtype)
    assert_promise(PCA(device=device).fit(X), X)


@pytest.mark.parametrize(
    "name", [*REAL, "sst_pacific.npy", "airquality.npy", "kg1_genotypes.npz", "neurons10k_counts.npz"]
)
def test_real_matrices_give_their_published_variances(device, name):
    expected = json.loads(data_file("expected.json").read_text())[f"matrices/{name}"]["leading_variances"]
    X = sp.load_npz(data_file(f"matrices/{name}")) if name.startswith("neurons") else real(name)
    np.testing.assert_allclose(PCA(4, missing="mean", device=device).fit(X).explained_variance_, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "k"), [("minilm_sentences.npy", 128), ("patches12.npz", 0.99), ("kg1_genotypes.npz", 20)]
)
def test_usual_data_stays_on_the_fast_rung(name, k):
    X = real(name)
    pca = PCA(k, device="cpu").fit(X)
    assert pca.report_.precision == "float32"
    assert pca.report_.passes == (1 if len(X) > X.shape[1] else 2)
    assert_promise(pca, X)


@pytest.mark.parametrize(
    ("dtype", "decades", "expected"),
    [
        ("f4", 0.5, ("covariance_eigh", "float32")),
        ("f4", 3, ("covariance_eigh", "float64")),
        ("f8", 9, ("full", "float64")),
    ],
)
def test_the_ladder_climbs_only_as_far_as_it_must(dtype, decades, expected):
    X = known(5000, np.logspace(0, -decades, 70), 70).astype(dtype)
    pca = PCA(device="cpu").fit(X)
    assert (pca.report_.solver, pca.report_.precision) == expected
    assert_promise(pca, X)


@pytest.mark.parametrize("solver", ["covariance_eigh", "krylov"])
@pytest.mark.parametrize("kind", ["two values", "repeated rows", "copied columns"])
def test_rounding_that_does_not_average_out(device, solver, kind):
    B = known(20_000, np.logspace(0, -1.5, 8), 40)
    X = {
        "two values": np.where(B > 0, 0.7, 0.1),
        "repeated rows": np.repeat(B[:25] + 1, 800, axis=0),
        "copied columns": (B[:, :8] + 1)[:, np.arange(200) % 8],
    }[kind].astype(np.float32)
    assert_promise(PCA(8, svd_solver=solver, device=device).fit(X), X)


def test_a_tighter_tol_is_kept(device):
    X = known(3000, [3, 2, 1], 30).astype(np.float32)
    assert_promise(PCA(3, tol=1e-10, device=device).fit(X), X, tol=1e-10)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_fit_repeats_to_the_bit(device, solver):
    X = known(600, np.linspace(3, 1, 50), 200).astype(np.float32)
    first, second = (PCA(5, svd_solver=solver, device=device).fit(X) for _ in range(2))
    assert np.array_equal(first.components_, second.components_)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}])
def test_a_few_null_or_faint_directions_cost_one_thin_pass(device, transpose, options):
    X = known(3000, [*np.linspace(3, 1, 76), 1e-7, 1e-10], 80) + 4 * ("center" not in options)
    X = X.T if transpose else X
    pca = PCA(svd_solver="gram" if transpose else "covariance_eigh", device=device, **options).fit(X)
    assert pca.report_.solver != "full"
    assert_promise(pca, X, **options)


def test_a_fraction_of_a_large_matrix_knows_what_it_leaves_out(device):
    variances = 1 / np.arange(1, 451)
    pca = PCA(0.8, device=device).fit(known(2000, np.sqrt(variances), 450))
    left = variances[np.searchsorted(np.cumsum(variances), 0.8 * variances.sum()) + 1 :]
    np.testing.assert_allclose(pca.model_.tail_norms, [np.linalg.norm(left, power) for power in (1, 2, 3)], rtol=1e-5)
