"""The tensor-core rungs, and the self-test that a card must pass before one is used."""

from dataclasses import replace

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from gpupca._types import Array
from gpupca.backends.cuda import products
from gpupca.backends.protocol import Precision

TF32 = Precision("tf32", np.dtype(np.float32), run=products.RUN, bits=11)
# For 8-bit data: float16 holds whole numbers up to 2,048, so each product is exact.
FLOAT16 = Precision("float16", np.dtype(np.float16), run=products.RUN)

_FIRST_CAPABILITY = {TF32: (8, 0), FLOAT16: (7, 0)}
_LONG_RUN_ERROR = 1.5e-5  # in any entry; a card that truncates more gets runs half as long, which halves its bias
_WORST_ERROR = 1e-4  # beyond it, even well-conditioned data would have to climb


def syrk(block: Array, precision: Precision) -> Array:
    return products.cross(block, block, tf32=precision.name == TF32.name, run=precision.run or products.RUN)


def tested(precision: Precision, capability: tuple[int, int]) -> Precision | None:
    """The rung with the error that it shows on the current card, or None if it is of no use there."""
    if capability < _FIRST_CAPABILITY[precision]:
        return None
    try:
        error = _largest_error(precision)
        if error > _LONG_RUN_ERROR:
            precision = replace(precision, run=precision.run // 2)
            error = _largest_error(precision)
    except cublas.CUBLASError:
        return None
    return replace(precision, error=error) if error <= _WORST_ERROR else None


def _largest_error(precision: Precision) -> float:
    """Of two full runs, with a factor common to all columns, so that sums grow and any truncation shows."""
    random, shape = np.random.default_rng(0), (2 * precision.run, 32)
    sample = random.uniform(-170, 170, shape) + random.uniform(-85, 85, (shape[0], 1))
    sample = (sample.astype(np.float16) if precision.bits else sample.round()).astype(np.float64)  # exact on the rung
    product, exact = syrk(cupy.asarray(sample.astype(precision.dtype)), precision).get(), sample.T @ sample
    norms = np.sqrt(exact.diagonal())
    return float((abs(product - exact) / np.outer(norms, norms)).max())
