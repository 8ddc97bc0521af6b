"""Gradients for PyTorch. The results are made as usual; the backward pass runs their block function under autograd."""

import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpupca._types import F64
from gpupca.backends.protocol import Backend
from gpupca.model import Model
from gpupca.transform.functions import Arithmetic, BlockFunction

Gradient = Callable[[Any, Any], Any]  # of the input, from the input and that of the results
_BLOCK_VALUES = 2**22


def attach(results: Any, given: Any, gradient: Gradient) -> Any:
    """The results, through which gradients reach `given` if both are tensors."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(given, tensor) and isinstance(results, tensor) and given.requires_grad:
        return _function().apply(results, given, gradient)
    return results


def of_function(kind: type[BlockFunction], model: Model, given: Any, weights: Any) -> Any:
    backend: Any = Torch(given)
    function = kind(model, backend, Arithmetic(F64, False, F64))
    rows = max(_BLOCK_VALUES // model.n_features, 1)
    blocks = zip(given.split(rows), weights.split(rows), strict=True)
    return backend.torch.cat([backend.gradient(function, *block, model.missing == "drop") for block in blocks])


@cache
def _function() -> Any:
    function: Any = sys.modules["torch"].autograd.Function

    class Applied(function):
        @staticmethod
        def forward(context: Any, results: Any, given: Any, gradient: Gradient) -> Any:
            context.mark_dirty(results)  # They have been filled in place.
            context.save_for_backward(given)
            context.gradient = gradient
            return results

        @staticmethod
        def backward(context: Any, weights: Any) -> tuple[Any, ...]:
            return weights.new_zeros(()).expand_as(weights), context.gradient(*context.saved_tensors, weights), None

    return Applied


class Torch:
    """As much of a backend as block functions use: in float64, and differentiable."""

    name = "torch"
    project = Backend.project

    def __init__(self, like: Any) -> None:
        self.torch = torch = sys.modules["torch"]
        self._device = like.device if like.is_cuda else "cpu"
        self.matmul = torch.matmul
        ours = {"ascontiguousarray": torch.Tensor.contiguous, "zeros": lambda shape, _: self.asarray(np.zeros(shape))}
        self.xp = SimpleNamespace(**vars(torch) | ours)

    def gradient(self, function: Callable[[Any], Any], given: Any, weights: Any, drops: bool) -> Any:
        """With `drops`, a row that has a missing value gets none, where its NaN would spread."""

        def total(rows: Any) -> Any:
            rows = self.asarray(rows)
            if drops:
                rows = self.torch.where(rows.isnan().any(-1, keepdim=True), 0.0, rows)
            return (function(rows).reshape(weights.shape) * self.asarray(weights)).sum()

        return self.torch.autograd.functional.vjp(total, given, create_graph=self.torch.is_grad_enabled())[1]

    def asarray(self, array: Any, dtype: Any = None) -> Any:
        tensor = self.torch.tensor(np.ascontiguousarray(array)) if isinstance(array, np.ndarray) else array
        return tensor.to(self._device).double()

    def shift(self, block: Any, shift: Any, factor: Any, dtype: Any) -> Any:
        shifted = block - shift[..., None, :]
        return shifted if factor is None else shifted * factor[..., None, :]

    def squares(self, block: Any) -> Any:
        return (block**2).sum(0)
