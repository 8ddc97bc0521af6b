"""The error estimate for tensor cores stays above the true error, and near enough to it to save passes."""

import numpy as np
import pytest

from gpupca import PCA, IncrementalPCA
from tests.standin import installed
from tests.truth import assert_promise, known, promise_used

N, D = 40_000, 24
SMOOTH = known(N, np.arange(1, D + 1) ** -0.5, D) + 0.2
CENTRES = np.random.default_rng(0).standard_normal((8, D))
DATA = {
    "smooth": SMOOTH,
    "sorted": SMOOTH[np.argsort(SMOOTH[:, 0])],
    "clusters in order": SMOOTH + np.repeat(CENTRES, N // 8, axis=0),
    "on a grid": SMOOTH.astype(np.float16),
    "pixels": np.rint(np.maximum(SMOOTH, 0) * 100) / 255,
    "two values": np.where(SMOOTH > 0, 1.00048, -1.00048),
    "units": SMOOTH * np.logspace(-1, 1, D),
    "repeated blocks": np.tile(SMOOTH[:2000], (20, 1)),
}


def fit(gpu, X, k, **options):
    return PCA(k, device="cuda", **options).fit(gpu.asarray(X))


@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}])
def test_ordinary_data_takes_one_pass_and_its_estimate_is_above_its_error(gpu, name, options):
    X = DATA[name].astype(np.float32)
    pca = fit(gpu, X, 4, **options)
    assert (pca.report_.precision, pca.report_.passes) == (gpu.precisions(X.dtype)[0].name, 1)
    used = promise_used(pca.model_.components, pca.model_.variances, X, **options)
    assert used < pca.report_.error_estimate / 1e-4 < 1


@pytest.mark.parametrize("name", ["smooth", "sorted", "two values"])
def test_the_estimate_is_within_five_times_the_error(gpu, name):
    X = DATA[name].astype(np.float32)
    pca = fit(gpu, X, 8)
    assert pca.report_.error_estimate / 1e-4 < 5 * promise_used(pca.model_.components, pca.model_.variances, X)


def test_the_columns_variances_are_not_shrunk(gpu):
    X = SMOOTH.astype(np.float32)
    np.testing.assert_allclose(fit(gpu, X, 4).model_.feature_std, X.std(axis=0, dtype=float, ddof=1), rtol=2e-7)


@pytest.mark.parametrize("decades", [1, 1.5, 2, 3])
def test_steep_spectra_keep_the_promise(gpu, decades):
    X = known(N, np.logspace(0, -decades, D), D).astype(np.float32)
    assert_promise(fit(gpu, X, None), X)


@pytest.mark.parametrize(("capability", "precision"), [((9, 0), "float64"), ((8, 9), "float32")])
def test_a_failure_escalates_once_to_the_cheapest_finer_arithmetic(capability, precision):
    X = known(N, np.logspace(0, -1.5, D), D).astype(np.float32)
    with installed(capability=capability):
        import cupy

        pca = PCA(device="cuda").fit(cupy.asarray(X))
    assert (pca.report_.precision, pca.report_.passes) == (precision, 2)


def test_few_rows_do_not_start_on_tensor_cores(gpu):
    report = fit(gpu, SMOOTH[:1500].astype(np.float32), 4).report_
    assert (report.precision, report.passes) == ("float32", 1)


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
@pytest.mark.parametrize("name", ["smooth", "sorted", "two values"])
def test_a_stream_stays_on_tensor_cores(gpu, estimator, name):
    X, pca = DATA[name].astype(np.float32), estimator(4, device="cuda", memory="16MB")
    for chunk in np.array_split(X, 2):
        pca.partial_fit(gpu.asarray(chunk))
    assert pca.report_.precision == gpu.precisions(X.dtype)[0].name
    assert promise_used(pca.model_.components, pca.model_.variances, X) < pca.report_.error_estimate / 1e-4 < 1


@pytest.mark.parametrize("k", [4, 20, None])
def test_a_stream_that_turns_steep_keeps_the_promise(gpu, k):
    X = np.vstack([SMOOTH[:20_000], 300 * known(20_000, np.logspace(0, -4, D), D)]).astype(np.float32)
    assert_promise(PCA(k, device="cuda", memory="16MB").fit(map(gpu.asarray, np.array_split(X, 2))), X)
