"""Operations on stacks of small float64 matrices, (members, rows, columns). `cuda/linalg.py` has a GPU's."""

from typing import Any

import numpy as np

from gpupca._types import Array
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import Backend

# NumPy pays for each innermost row, and BLAS for each product, so the CPU lays few columns out as separate planes.
_FEW_COLUMNS, _VERY_FEW_COLUMNS = 8, 4
_SYRK_ORDER = 160  # below it, two general products are quicker than the symmetric one


class Stacks:
    """Used inside a backend's `active()`. The factorisations take finite input, and raise LinAlgError on failure."""

    xp: Any = np

    def widen(self, stack: Array) -> Array:
        """A float64 copy of the members' rows, in the memory order that suits them."""
        if stack.shape[2] > _FEW_COLUMNS:
            return stack.astype(np.float64, order="C")
        return stack.transpose(2, 0, 1).astype(np.float64, order="C").transpose(1, 2, 0)

    def join(self, parts: list[Array]) -> Array:
        """Concatenate small results, in the memory order that suits them."""
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        out = np.empty(shape, parts[0].dtype, "F" if shape[-1] <= _VERY_FEW_COLUMNS else "C")
        return np.concatenate(parts, out=out)

    def sums(self, stack: Array, weights: Array | None = None) -> Array:
        """Column sums, (members, columns). Weights are (members, rows, 1)."""
        if stack.shape[2] > _FEW_COLUMNS:
            return ((np.ones((1, stack.shape[1])) if weights is None else weights.mT) @ stack)[:, 0]
        planes = stack.transpose(2, 0, 1)
        return (planes @ np.ones(stack.shape[1]) if weights is None else np.vecdot(planes, weights[..., 0])).T

    def squares(self, stack: Array) -> Array:
        return np.einsum("mij,mij->mj", stack, stack)

    def syrk(self, stack: Array) -> Array:
        """`stack.mT @ stack`."""
        members, _, order = stack.shape
        if order <= _VERY_FEW_COLUMNS:
            out = np.empty((order, order, members))
            planes = stack.transpose(2, 0, 1)
            for column in range(order):
                out[column:, column] = out[column, column:] = np.vecdot(planes[column], planes[column:])
            return out.T
        if order >= _SYRK_ORDER:
            return stack.mT @ stack
        out = np.empty((members, order, order))
        for half in slice(order // 2), slice(order // 2, order):
            np.matmul(stack.mT[:, half], stack, out=out[:, half])
        return out

    def matmul(self, a: Array, b: Array) -> Array:
        if a.strides[0] == b.strides[0] == a.itemsize and len(a) > 1:  # The members lie innermost.
            return np.einsum("mij,mjk->mik", a, b, order="F")
        return _for_blas(a) @ _for_blas(b)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Eigenvalues, descending, and their vectors as columns."""
        values, vectors = np.linalg.eigh(matrices)
        return values[:, ::-1], vectors[..., ::-1]

    def svd(self, stack: Array) -> tuple[Array, Array]:
        """Singular values, descending, and right singular vectors as columns."""
        tall = stack.shape[1] > 1.5 * stack.shape[2]  # Then the triangle spares the left vectors.
        _, values, rows = np.linalg.svd(np.linalg.qr(stack, mode="r") if tall else stack, full_matrices=False)
        return values, rows.mT

    def orthonormalise(self, stack: Array) -> Array:
        """Q of the QR factorisation, up to signs. Columns that depend on earlier ones may come back short."""
        if stack.shape[2] == 1:
            return stack / np.sqrt(self.squares(stack) + 1e-300)[:, None]
        return np.linalg.qr(stack)[0]


def stacks_on(backend: Backend) -> Stacks:
    if backend is CPU:
        return Stacks()
    from gpupca.backends.cuda.linalg import CudaStacks

    return CudaStacks()


def _for_blas(stack: Array) -> Array:
    return stack if stack.itemsize in stack.strides[1:] and min(stack.strides) >= 0 else np.ascontiguousarray(stack)
