"""A small built-in table."""

import numpy as np
from numpy.typing import NDArray

HALD_FEATURES = (
    "tricalcium aluminate",
    "tricalcium silicate",
    "tetracalcium aluminoferrite",
    "dicalcium silicate",
)


def hald() -> NDArray[np.float64]:
    """Percent by weight of four ingredients in 13 cements (Woods, Steinour and Starke, 1932)."""
    columns = [
        [7, 1, 11, 11, 7, 11, 3, 1, 2, 21, 1, 11, 10],
        [26, 29, 56, 31, 52, 55, 71, 31, 54, 47, 40, 66, 68],
        [6, 15, 8, 8, 6, 9, 17, 22, 18, 4, 23, 9, 8],
        [60, 52, 20, 47, 33, 22, 6, 44, 22, 26, 34, 12, 12],
    ]
    return np.array(columns, dtype=np.float64).T.copy()
