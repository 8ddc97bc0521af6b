"""What is particular to a GPU, seen through gpupca.PCA."""

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca.backends import cuda
from tests.truth import assert_promise, known

X = (known(12_000, np.arange(1, 33) ** -0.5, 32) + 3).astype(np.float32)


def fit(data, k=4, **options):
    return gpupca.PCA(k, **{"device": "cuda", **options}).fit(data)


@pytest.fixture
def small_blocks(gpu, monkeypatch):
    """Or a job this small would be one block."""
    monkeypatch.setattr(gpu, "block_bytes", 2**17)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_usual_data_stays_on_the_first_precision(gpu, dtype, wide, resident):
    data = (X * 30 if dtype == "uint8" else X).astype(dtype)
    data = data.T if wide else data
    pca = fit(gpu.asarray(data) if resident else data, svd_solver="gram" if wide else "covariance_eigh")
    assert_promise(pca, data)
    # Host data this narrow takes longer to arrive than to multiply, so nothing is gained by rounding it.
    expected = gpu.precisions(data.dtype)[0].name if resident or dtype == "uint8" else "float32"
    assert (pca.report_.precision, pca.report_.passes) == (expected, 1 + wide)


def two_valued():
    """Every value rounds the same way, so errors do not average out."""
    return np.where(X > 3, np.float32(1.00048), np.float32(-1.00048))


def one_outlier():
    data = X.copy()
    data[7000, :2] = 4096 * 1.00045 + 3
    return data


def ill_conditioned():
    return known(12_000, np.logspace(0, -5, 4), 32).astype(np.float32)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("make", [two_valued, one_outlier, ill_conditioned])
def test_data_that_tf32_would_get_wrong_keeps_the_promise(gpu, make, monkeypatch):
    monkeypatch.setenv("CUPY_TF32", "1")
    assert_promise(fit(gpu.asarray(make()), svd_solver="covariance_eigh"), make())


@pytest.mark.parametrize("solver", ["covariance_eigh", "krylov", "full"])
def test_cupy_tf32_changes_no_result(machine, monkeypatch, solver):
    def results():
        pca = fit(X, svd_solver=solver)
        scores = pca.transform(X)
        return pca.components_, scores, pca.inverse_transform(scores)

    usual = results()
    monkeypatch.setenv("CUPY_TF32", "1")
    for expected, found in zip(usual, results(), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("device", "used"), [("auto", "cuda:1"), ("cuda:0", "cuda:0"), ("cpu", "cpu")])
def test_scores_stay_on_the_inputs_device(machine, monkeypatch, device, used, sparse):
    monkeypatch.delenv("GPUPCA_DEVICE", raising=False)
    with cuda.open_device(1).active():
        data = cuda.open_device(1).asarray(scipy.sparse.csr_array(X) if sparse else X)
    pca = fit(data, device=device)
    scores = pca.transform(data)
    assert (pca.report_.device, scores.device.id) == (used, 1)
    np.testing.assert_allclose(scores.get(), (X - pca.mean_) @ pca.components_.T, atol=1e-4)


def test_device_input_is_neither_copied_nor_changed(machine):
    data = cuda.open_device(0).asarray(np.tile(X, (4, 1)))
    cuda.open_device(0).precisions(X.dtype)
    machine.gpus[0].peak = 0
    fit(data, memory="2MB")
    assert machine.gpus[0].peak - data.nbytes <= 2e6
    assert machine.pinned == 0
    np.testing.assert_array_equal(data.get(), np.tile(X, (4, 1)))


def test_out_of_memory_shrinks_the_blocks_and_goes_on(machine):
    cuda.open_device(0).precisions(X.dtype)
    machine.gpus[0].limit = X.nbytes // 2
    pca = fit(X, memory="1GB")
    assert_promise(pca, X)
    np.testing.assert_allclose(pca.transform(X), (X - pca.mean_) @ pca.components_.T, atol=1e-4)
    assert machine.gpus[0].pool_freed >= 2


def test_orders_past_the_eigensolvers_limit_take_another_route(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "largest_order", 100)
    data = known(400, 1 / np.arange(1, 41), 200)
    pca = fit(data)
    assert pca.report_.solver == "krylov"
    assert_promise(pca, data)


@pytest.mark.parametrize("fault", ["status", "nan", "error"])
def test_a_failing_eigensolver_gives_way_to_another(machine, fault):
    cuda.open_device(0)
    machine.failing["eigh"] = fault
    assert_promise(fit(X, svd_solver="covariance_eigh"), X)


def test_a_small_host_job_does_not_start_cuda(machine, monkeypatch):
    monkeypatch.delenv("GPUPCA_DEVICE", raising=False)
    fit(X, device="auto").transform(X)
    assert machine.gpus[0].peak == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bfloat16_tensors_are_fitted_as_16_bit_floats(gpu, device):
    pytest.importorskip("ml_dtypes")
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X).to(torch.bfloat16).requires_grad_()
    pca, values = fit(tensor, device=device), tensor.detach().float().numpy()
    assert_promise(pca, values)
    scores = pca.transform(tensor)
    np.testing.assert_allclose(scores.detach().numpy(), (values - pca.mean_) @ pca.components_.T, atol=1e-4)
