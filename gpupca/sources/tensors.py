"""CuPy, PyTorch, JAX and other CUDA arrays, seen as NumPy or CuPy arrays on the device where they are."""

import sys
from typing import Any

import numpy as np

from gpupca._types import Array, DType
from gpupca.backends import cuda, devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import Backend, Sink


def is_instance(data: object, module: str, name: str) -> bool:
    """A library that has not been imported cannot have made the data, so none is imported to find out."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def unwrap(X: Any) -> Array | None:
    """A view of X's memory, or None if X is not one of these libraries' arrays."""
    if device_id(X) is not None:
        return X
    if is_instance(X, "torch", "Tensor"):
        return _from_torch(X)
    if is_instance(X, "jax", "Array"):
        return cuda.adopt(X) if _jax_device(X).platform == "gpu" else np.asarray(X)
    return _from_interface(X) if hasattr(X, "__cuda_array_interface__") else None


def to_host(X: Any) -> Any:
    """One of these libraries' arrays as NumPy's. Anything else is left as it is."""
    array = unwrap(X)
    return X if array is None else CPU.to_host(array)


def device_id(array: Array) -> int | None:
    """The GPU that holds an unwrapped array, or None if it is on the host."""
    if is_instance(array, "cupy", "ndarray"):
        return array.device.id
    sparse = sys.modules.get("cupyx.scipy.sparse")
    return array.data.device.id if sparse and sparse.issparse(array) else None


def rewrap(result: Array, like: Any) -> Any:
    """A dense NumPy or CuPy result as the kind of array that `like` is, on its device."""
    if is_instance(like, "torch", "Tensor"):
        return _export(result, sys.modules["torch"].from_dlpack).to(like.device)
    if is_instance(like, "jax", "Array"):
        jax = sys.modules["jax"]
        return jax.device_put(_export(result, jax.numpy.from_dlpack), _jax_device(like))
    backend = devices.backend_of(device_id(unwrap(like)))
    with backend.active():
        return backend.asarray(result)


def empty_tensor(like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    """None unless `like` is a tensor. In CuPy's pool, a result could be reused while another stream still reads it."""
    if is_instance(like, "torch", "Tensor") and (like.is_cuda or like.is_cpu):
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
    return None


def writable(out: Any) -> Any:
    """A view through which `out` can be filled."""
    if is_instance(out, "jax", "Array") or (is_instance(out, "torch", "Tensor") and not (out.is_cuda or out.is_cpu)):
        raise ValueError("out cannot be a JAX array, or a tensor that is not on the CPU or CUDA. Leave it out.")
    array = unwrap(out)
    return out if array is None else array


def sink(target: Any, backend: Backend) -> Sink:
    """A GPU's backend can store its pieces anywhere, but the others only on the host."""
    return target if device_id(target) is None or backend.xp is not np else _Uploads(target)


class _Uploads:
    def __init__(self, target: Array) -> None:
        self._target = target
        self._backend = devices.backend_of(device_id(target))

    def __setitem__(self, span: slice, piece: Array) -> None:
        with self._backend.active():
            self._target[span] = self._backend.asarray(piece)
            self._backend.xp.cuda.get_current_stream().synchronize()  # Its owner may read it on another stream.


def _export(result: Array, from_dlpack: Any) -> Any:
    if device_id(result) is None:
        return from_dlpack(np.require(result, requirements=["C", "W"]))
    with result.device:  # CuPy orders the consumer after the current GPU's stream
        return from_dlpack(result if min(result.strides, default=0) >= 0 else result.copy())


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided:
        raise ValueError(
            f"PyTorch tensors of layout {tensor.layout} are not supported. "
            "Pass X.to_dense(), or a SciPy or CuPy sparse matrix."
        )
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_cuda:
        return cuda.adopt(tensor)
    tensor = tensor.cpu()  # a copy only from a device that is not CUDA, such as Apple's
    if tensor.dtype == torch.bfloat16:
        from ml_dtypes import bfloat16

        return tensor.view(torch.int16).numpy().view(bfloat16)
    return tensor.numpy()


def _from_interface(X: Any) -> Array:
    """CuPy would copy it to the current GPU, so the GPU that holds it is made current."""
    cupy, address = cuda.open_device(None).xp, X.__cuda_array_interface__["data"][0]
    with cuda.open_device(cupy.cuda.runtime.pointerGetAttributes(address).device if address else None).active():
        return cupy.asarray(X)


def _jax_device(array: Any) -> Any:
    device, *others = array.devices()
    if others:
        raise ValueError(
            f"This JAX array is sharded over {len(others) + 1} devices. "
            "Gather it with jax.device_put(X, jax.devices()[0])."
        )
    return device
