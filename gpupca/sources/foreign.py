"""CuPy, PyTorch and JAX arrays, seen as NumPy or CuPy arrays on the device where they are.

A library that has not been imported cannot have made the input, so none is imported here.
"""

import sys
from typing import Any

import numpy as np

from gpupca.backends import cuda
from gpupca.backends.base import Array


def unwrap(X: Any) -> Array | None:
    """A view of X's memory, or None if X is not one of these libraries' arrays."""
    if card(X) is not None:
        return X
    if _is(X, "torch", "Tensor"):
        return _from_torch(X)
    if _is(X, "jax", "Array"):
        return cuda.adopt(X) if _jax_device(X).platform == "gpu" else np.asarray(X)
    return None


def card(array: Array) -> int | None:
    """The card that holds an unwrapped array, or None if it is on the host."""
    if _is(array, "cupy", "ndarray"):
        return array.device.id
    sparse = sys.modules.get("cupyx.scipy.sparse")
    return array.data.device.id if sparse and sparse.issparse(array) else None


def rewrap(result: Array, like: Any) -> Any:
    """A dense NumPy or CuPy result as the kind of array that `like` is, on its device."""
    if _is(like, "torch", "Tensor"):
        return _export(result, sys.modules["torch"].from_dlpack).to(like.device)
    if _is(like, "jax", "Array"):
        jax = sys.modules["jax"]
        return jax.device_put(_export(result, jax.numpy.from_dlpack), _jax_device(like))
    if (index := card(like)) is not None:
        backend = cuda.open_device(index)
        with backend.active():
            return backend.asarray(result)
    return result if card(result) is None else result.get()


def _is(X: Any, library: str, kind: str) -> bool:
    return isinstance(X, getattr(sys.modules.get(library), kind, ()))


def _export(result: Array, from_dlpack: Any) -> Any:
    if card(result) is None:
        return from_dlpack(np.require(result, requirements=["C", "W"]))
    with result.device:  # CuPy orders the consumer after the current card's stream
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


def _jax_device(array: Any) -> Any:
    device, *others = array.devices()
    if others:
        raise ValueError(
            f"This JAX array is spread over {len(others) + 1} devices. "
            "Gather it with jax.device_put(X, jax.devices()[0])."
        )
    return device
