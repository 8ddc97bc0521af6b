"""Sparse blocks, SciPy's or CuPy's, made without copying or changing the caller's arrays."""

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


def like(matrix: Array, values: Array, indices: Array, indptr: Array, shape: tuple[int, int]) -> Array:
    """A matrix of the same class, from some or all of its rows or columns."""
    if isinstance(values, np.ndarray):
        return compressed(type(matrix), values, indices, indptr, shape)
    if not matrix.has_canonical_format:  # CuPy's products would sort the shared arrays in place.
        return type(matrix)((values, indices, indptr), shape=shape, copy=True)
    part = compressed(type(matrix), values, indices, indptr, shape)
    part.has_canonical_format = True
    return part


def with_values(block: Array, values: Array) -> Array:
    """The same pattern with other values. `astype` would sort the caller's indices in place."""
    return like(block, values, block.indices, block.indptr, block.shape)


def summed(block: Array) -> Array:
    """Without duplicate entries, which must be added before they are squared."""
    if not block.has_canonical_format:
        block = block.copy()
        block.sum_duplicates()
    return block
