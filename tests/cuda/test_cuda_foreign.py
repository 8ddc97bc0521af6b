"""CuPy, PyTorch and JAX arrays go in without a copy, and come back as they went in."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

from gpupca.backends import cuda
from gpupca.errors import DeviceError
from gpupca.sources import tensors

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize("other", [X, X.tolist(), "data.npy", scipy.sparse.csr_array(X), None])
def test_other_input_is_left_alone(machine, other):
    assert tensors.unwrap(other) is None
    assert tensors.device_id(other) is None


@pytest.mark.parametrize("matrix", [X, scipy.sparse.csr_array(X)])
def test_cupy_results_return_to_the_inputs_device(machine, matrix):
    with cuda.open_device(1).active():
        given = cuda.open_device(1).asarray(matrix)
    assert tensors.unwrap(given) is given
    assert tensors.device_id(given) == 1
    for result in X, cuda.open_device(0).asarray(X):
        back = tensors.rewrap(result, given)
        assert tensors.device_id(back) == 1
        np.testing.assert_array_equal(back.get(), X)
        np.testing.assert_array_equal(tensors.rewrap(result, X), X)


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not cuda.count():
        pytest.skip("no GPU")
    return request.param


def on_host(array):
    return (array if tensors.device_id(array) is None else array.get()).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "uint8"])
def test_torch(place, dtype):
    torch = pytest.importorskip("torch")
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    tensor = torch.tensor(X, device=place).to(getattr(torch, dtype)).requires_grad_(dtype != "uint8").T
    array = tensors.unwrap(tensor)
    assert array.dtype.name == dtype
    assert (array.ctypes.data if place == "cpu" else array.data.ptr) == tensor.data_ptr()
    np.testing.assert_array_equal(on_host(array), X.T)
    back = tensors.rewrap(array.astype(np.float32)[::-1], tensor)
    assert back.device == tensor.device
    np.testing.assert_array_equal(back.cpu().numpy(), X.T[::-1])


def test_sparse_torch_tensors_are_refused_with_a_hint():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="to_dense"):
        tensors.unwrap(torch.eye(3).to_sparse())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_jax(place, dtype):
    jax = pytest.importorskip("jax")
    if place == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    given = jax.device_put(X, jax.devices(place)[0]).astype(dtype)
    array = tensors.unwrap(given)
    assert array.dtype.name == dtype
    assert (array.ctypes.data if place == "cpu" else array.data.ptr) == given.unsafe_buffer_pointer()
    for result in array.astype(np.float32), X.astype(np.float64):
        back = tensors.rewrap(result, given)
        assert isinstance(back, jax.Array) and back.devices() == given.devices()
        np.testing.assert_array_equal(np.asarray(back), X)


class Tensor:
    """As much of a PyTorch tensor on a GPU as is used."""

    layout, is_cuda = "strided", True

    def __init__(self, exported):
        self.exported, self.device = exported, exported.device.id

    detach = resolve_conj = resolve_neg = lambda self: self

    def __dlpack_device__(self):
        return 2, self.device

    def to(self, device):
        assert device == self.device
        return self


@pytest.fixture
def tensor(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, strided="strided", from_dlpack=Tensor))
    import cupy

    with cupy.cuda.Device(1):
        return Tensor(cupy.asarray(X))


def test_a_cuda_tensor_stays_on_its_device(tensor):
    array = tensors.unwrap(tensor)
    assert (tensors.device_id(array), array.data.ptr) == (1, tensor.exported.data.ptr)
    assert tensors.rewrap(array, tensor).exported is array


def test_a_cuda_tensor_without_a_working_cupy_says_what_to_install(machine, tensor):
    machine.missing.add("cublas")
    with pytest.raises(DeviceError, match="pip install"):
        tensors.unwrap(tensor)
