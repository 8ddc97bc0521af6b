"""What a stored dtype means for the arithmetic."""

from typing import Any

import numpy as np

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)


def is_whole(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether float32 holds every value of it."""
    return dtype.itemsize <= (2 if is_whole(dtype) else 4)


def is_long(dtype: np.dtype[Any]) -> bool:
    """Whether it has integers that float64 does not."""
    return is_whole(dtype) and dtype.itemsize == 8


def rounding(dtype: np.dtype[Any]) -> float:
    """The `eps` of the rule for null components."""
    return 2.0**-23 if is_narrow(dtype) and not is_whole(dtype) else 2.0**-52


def default_tol(dtype: np.dtype[Any]) -> float:
    return 1e-4 if is_narrow(dtype) else 1e-8


def result_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """scikit-learn's rule: float32 stays, and all else becomes float64."""
    return F32 if dtype.kind == "f" and dtype.itemsize == 4 else F64


def check_real(dtype: np.dtype[Any], name: str = "The input") -> None:
    if dtype.kind == "c":
        raise ValueError(
            f"Complex data not supported. {name} is {dtype}: give its real and imaginary parts as separate columns."
        )
    if dtype.kind not in "biuf" and dtype.name != "bfloat16":
        raise ValueError(f"{name} holds {dtype}, not numbers. Keep only numeric columns, or convert them.")
