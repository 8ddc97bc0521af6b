"""Types that every layer shares, and what a stored dtype means for the arithmetic."""

from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # NumPy's or CuPy's, which share no static type; a block may also be a sparse matrix of either
HostArray: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
T = TypeVar("T")

Missing: TypeAlias = Literal["raise", "drop", "mean"]
Whiten: TypeAlias = bool | Literal["zca"]
SolverName: TypeAlias = Literal["covariance_eigh", "gram", "full", "krylov"]  # "full" is QR, then SVD

F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)


def is_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsr")


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "biu"


def fits_float32(dtype: DType) -> bool:
    """Whether float32 holds every value of it."""
    return dtype.itemsize <= (2 if is_integer(dtype) else 4)


def is_long(dtype: DType) -> bool:
    """Whether it has integers that float64 does not."""
    return is_integer(dtype) and dtype.itemsize == 8


def storage_eps(dtype: DType) -> float:
    """The `eps` of the rule for null components."""
    if is_long(dtype):
        return 2.0**-64
    return 2.0**-23 if fits_float32(dtype) and not is_integer(dtype) else 2.0**-52


def default_tol(dtype: DType) -> float:
    return 1e-4 if fits_float32(dtype) else 1e-8


def result_dtype(dtype: DType) -> DType:
    """scikit-learn's rule: float32 stays, and all else becomes float64."""
    return F32 if dtype.kind == "f" and dtype.itemsize == 4 else F64


def check_real(dtype: DType, name: str = "The input") -> None:
    if dtype.kind == "c":
        raise ValueError(
            f"Complex data not supported. {name} is {dtype}: give its real and imaginary parts as separate columns."
        )
    if dtype.kind not in "biuf" and dtype.name != "bfloat16":
        raise ValueError(f"{name} holds {dtype}, not numbers. Keep only numeric columns, or convert them.")
