"""Factorisations that raise when they fail, which CuPy's do not."""

from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np

from gpupca._types import Array

LARGEST_ORDER = 26_000  # cuSOLVER's eigensolver is reported to stop near 26,700


def eigh(matrix: Array, count: int, enough: float = np.inf) -> tuple[Array, Array]:
    order = len(matrix)
    if _is_zero(matrix):  # cuSOLVER has given NaN for this one
        return cupy.zeros(count), cupy.eye(order, count)
    values, vectors = checked(cupy.linalg.eigh, matrix)
    # Copies, because a view would keep all the vectors alive, and be copied at each product.
    return values[::-1][: order if enough < np.inf else count].copy(), vectors[:, ::-1][:, :count].copy()


def svd(matrix: Array) -> tuple[Array, Array]:
    if _is_zero(matrix):
        return cupy.zeros(min(matrix.shape)), cupy.eye(matrix.shape[1], min(matrix.shape))
    _, values, rows = checked(cupy.linalg.svd, matrix, full_matrices=False)
    return values, rows.T


def qr_r(matrix: Array) -> Array:
    return checked(cupy.linalg.qr, matrix, mode="r").copy()  # CuPy's is a view of its copy of the whole matrix


def cholesky(matrix: Array) -> Array:
    return checked(cupy.linalg.cholesky, matrix).T


# CuPy compiles `any` and `all` at their first use, for seconds each. Its `max`, `min` and `sum` come compiled.
def _is_zero(matrix: Array) -> bool:
    return bool(matrix.max() == 0 and matrix.min() == 0)


def checked(factorise: Callable[..., Any], matrix: Array, **options: object) -> Any:
    try:
        with cupyx.errstate(linalg="raise"):
            result = factorise(matrix, **options)
    except RuntimeError as error:  # To import CuPy's class for these would load the library before it is needed.
        if "CUSOLVER_STATUS" not in str(error) or "ALLOC_FAILED" in str(error):
            raise
        raise np.linalg.LinAlgError(f"cuSOLVER's {factorise.__name__} failed with {error}") from error
    if not all(np.isfinite(float(part.sum())) for part in (result if isinstance(result, tuple) else [result])):
        raise np.linalg.LinAlgError(
            f"cuSOLVER's {factorise.__name__} gave NaN or infinity for a matrix of shape {matrix.shape}. "
            'Try device="cpu".'
        )
    return result
