"""Sparse matrices that share their arrays with another."""

from typing import Any

import numpy as np

from gpupca._types import Array, is_sparse


def compressed(kind: Any, values: Array, indices: Array, indptr: Array, shape: tuple[int, int]) -> Array:
    """A CSR or CSC matrix of this class. Given the arrays, its constructor would copy or check them."""
    matrix = kind(shape, dtype=values.dtype)
    matrix.data = values
    matrix.indices = indices
    matrix.indptr = indptr
    return matrix


def transposed(block: Array) -> Array:
    """`block.T`, which for part of a SciPy matrix would copy it."""
    if not is_sparse(block) or not isinstance(block.data, np.ndarray):
        return block.T
    other_format = type(type(block)((1, 1)).T)
    return compressed(other_format, block.data, block.indices, block.indptr, block.shape[::-1])
