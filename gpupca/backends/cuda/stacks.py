"""Stacks of small float64 matrices on a card."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from gpupca._types import Array
from gpupca.backends.cuda import linalg, products

# CuPy gives every stack to cuSOLVER's Jacobi solver. Its cost outgrows a loop over the divide-and-conquer one.
JACOBI_ORDER = 256
# In one call: cuSOLVER counts its workspace in 32 bits, and some of its kernels count members in 16.
MOST_MEMBERS, MOST_VALUES = 2**16 - 1, 2**27
_JACOBI_SVD = 32  # CuPy's SVD is batched only if neither side is longer


class CudaStacks:
    xp: Any = cupy

    def widen(self, stack: Array) -> Array:
        return stack.astype(np.float64, order="C")

    def join(self, parts: list[Array]) -> Array:
        return parts[0] if len(parts) == 1 else cupy.concatenate(parts)

    def sums(self, stack: Array, weights: Array | None = None) -> Array:
        if weights is None:
            weights = cupy.broadcast_to(cupy.ones((stack.shape[1], 1)), (*stack.shape[:2], 1))
        return self.matmul(weights.mT, stack)[:, 0]

    def squares(self, stack: Array) -> Array:
        return self.sums(stack * stack)

    def syrk(self, stack: Array) -> Array:
        return self.matmul(stack.mT, stack)

    def matmul(self, a: Array, b: Array) -> Array:
        return products.stacked(a, b)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        order = matrices.shape[1]
        if order > JACOBI_ORDER:
            values, vectors = zip(*(linalg.eigh(matrix, order) for matrix in matrices), strict=True)
            return cupy.stack(values), cupy.stack(vectors)
        # cuSOLVER has given NaN for a matrix of zeros, so those are solved as the identity.
        zero = abs(matrices).max(axis=(1, 2)) == 0
        rising, columns = self._split(cupy.linalg.eigh, matrices + zero[:, None, None] * cupy.eye(order))
        return rising[:, ::-1] * ~zero[:, None], columns[..., ::-1].copy()

    def svd(self, stack: Array) -> tuple[Array, Array]:
        if max(stack.shape[1:]) > _JACOBI_SVD:
            values, vectors = zip(*map(linalg.svd, stack), strict=True)
            return cupy.stack(values), cupy.stack(vectors)
        _, singular, rows = self._split(cupy.linalg.svd, stack, full_matrices=False)
        return singular, rows.mT

    def orthonormalise(self, stack: Array) -> Array:
        """By Cholesky's factor, since CuPy's QR loops. The shift lets any stack factorise; each round gains 1e6."""
        shift = 2.0**-48 * stack.shape[2] * cupy.eye(stack.shape[2])
        for _ in range(3):
            stack = stack / cupy.sqrt(self.squares(stack) + 1e-300)[:, None]
            (lower,) = self._split(cupy.linalg.cholesky, self.syrk(stack) + shift)
            (inverse,) = self._split(cupy.linalg.inv, lower)
            stack = self.matmul(stack, inverse.mT)
        return stack

    def _split(self, factorise: Callable[..., Any], stack: Array, **options: object) -> list[Array]:
        step = max(min(MOST_MEMBERS, MOST_VALUES * len(stack) // stack.size), 1)
        results = [linalg.checked(factorise, stack[at : at + step], **options) for at in range(0, len(stack), step)]
        results = [result if isinstance(result, tuple) else (result,) for result in results]
        return [self.join(list(parts)) for parts in zip(*results, strict=True)]
