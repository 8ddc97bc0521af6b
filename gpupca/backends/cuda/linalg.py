"""Factorisations of matrices and of stacks. They raise when they fail, which CuPy's do not."""

from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np

from gpupca._types import Array
from gpupca.backends.cuda import products
from gpupca.backends.stacks import Stacks
from gpupca.errors import Hint, Message

LARGEST_ORDER = 26_000  # cuSOLVER's eigensolver is reported to stop near 26,700
# CuPy gives every stack to cuSOLVER's Jacobi solver. Its cost outgrows a loop over the divide-and-conquer one.
JACOBI_ORDER = 256
# In one call: cuSOLVER counts its workspace in 32 bits, and some of its kernels count matrices in 16.
MAX_MATRICES = 2**16 - 1
MAX_VALUES = 2**27
_JACOBI_SVD = 32  # CuPy's SVD is batched only if neither side is longer


def eigh(matrix: Array, count: int, enough: float = np.inf) -> tuple[Array, Array]:
    order = len(matrix)
    if _is_zero(matrix):  # cuSOLVER has given NaN for this one
        return cupy.zeros(count), cupy.eye(order, count)
    values, vectors = _checked(cupy.linalg.eigh, matrix)
    # Copies, because a view would keep all the vectors alive, and be copied at each product.
    return values[::-1][: order if enough < np.inf else count].copy(), vectors[:, ::-1][:, :count].copy()


def svd(matrix: Array) -> tuple[Array, Array]:
    if _is_zero(matrix):
        return cupy.zeros(min(matrix.shape)), cupy.eye(matrix.shape[1], min(matrix.shape))
    _, values, rows = _checked(cupy.linalg.svd, matrix, full_matrices=False)
    return values, rows.T


def qr_r(matrix: Array) -> Array:
    return _checked(cupy.linalg.qr, matrix, mode="r").copy()  # CuPy's is a view of its copy of the whole matrix


def cholesky(matrix: Array) -> Array:
    return _checked(cupy.linalg.cholesky, matrix).T


# CuPy compiles `any` and `all` at their first use, for seconds each. Its `max`, `min` and `sum` come compiled.
def _is_zero(matrix: Array) -> bool:
    return bool(matrix.max() == 0 and matrix.min() == 0)


def _checked(factorise: Callable[..., Any], matrix: Array, **options: object) -> Any:
    try:
        with cupyx.errstate(linalg="raise"):
            result = factorise(matrix, **options)
    except RuntimeError as error:  # To import CuPy's class for these would load the library before it is needed.
        if "CUSOLVER_STATUS" not in str(error) or "ALLOC_FAILED" in str(error):
            raise
        raise np.linalg.LinAlgError(f"cuSOLVER's {factorise.__name__} failed with {error}") from error
    if not all(np.isfinite(float(part.sum())) for part in (result if isinstance(result, tuple) else [result])):
        raise np.linalg.LinAlgError(
            Message(
                f"cuSOLVER's {factorise.__name__} gave NaN or infinity for a matrix of shape {matrix.shape}. Try ",
                Hint("device", "cpu"),
                ".",
            )
        )
    return result


class CudaStacks(Stacks):
    """Stacks of small float64 matrices."""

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
            values, vectors = zip(*(eigh(matrix, order) for matrix in matrices), strict=True)
            return cupy.stack(values), cupy.stack(vectors)
        # cuSOLVER has given NaN for a matrix of zeros, so those are solved as the identity.
        zero = abs(matrices).max(axis=(1, 2)) == 0
        ascending, columns = self._split(cupy.linalg.eigh, matrices + zero[:, None, None] * cupy.eye(order))
        return ascending[:, ::-1] * ~zero[:, None], columns[..., ::-1].copy()

    def svd(self, stack: Array) -> tuple[Array, Array]:
        if max(stack.shape[1:]) > _JACOBI_SVD:
            values, vectors = zip(*map(svd, stack), strict=True)
            return cupy.stack(values), cupy.stack(vectors)
        _, singular, rows = self._split(cupy.linalg.svd, stack, full_matrices=False)
        return singular, rows.mT

    def orthonormalise(self, stack: Array) -> Array:
        """Shifted CholeskyQR3, since CuPy's QR loops. The shift lets any stack factorise; each round gains 1e6."""
        shift = 2.0**-48 * stack.shape[2] * cupy.eye(stack.shape[2])
        for _ in range(3):
            stack = stack / cupy.sqrt(self.squares(stack) + 1e-300)[:, None]
            (lower,) = self._split(cupy.linalg.cholesky, self.syrk(stack) + shift)
            (inverse,) = self._split(cupy.linalg.inv, lower)
            stack = self.matmul(stack, inverse.mT)
        return stack

    def _split(self, factorise: Callable[..., Any], stack: Array, **options: object) -> list[Array]:
        step = max(min(MAX_MATRICES, MAX_VALUES * len(stack) // stack.size), 1)
        results = [_checked(factorise, stack[at : at + step], **options) for at in range(0, len(stack), step)]
        results = [result if isinstance(result, tuple) else (result,) for result in results]
        return [self.join(list(parts)) for parts in zip(*results, strict=True)]
