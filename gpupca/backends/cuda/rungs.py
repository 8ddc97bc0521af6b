"""The tensor-core rungs, and the self-test that a card must pass before one is used."""

from dataclasses import replace

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from gpupca.backends.base import Rung
from gpupca.backends.cuda import products

TF32 = Rung("tf32", np.dtype(np.float32))
# For 8-bit data: float16 holds whole numbers up to 2,048, so each product is exact.
FLOAT16 = Rung("float16", np.dtype(np.float16))

_FIRST_CAPABILITY = {TF32: (8, 0), FLOAT16: (7, 0)}
_WORST_ERROR = 1e-4  # in any entry; beyond it, even well-conditioned data would have to climb


def tested(rung: Rung, capability: tuple[int, int]) -> Rung | None:
    """The rung with the error that it shows on the current card, or None if it is of no use there."""
    if capability < _FIRST_CAPABILITY[rung]:
        return None
    # Two full runs, with a factor common to all columns, so that sums grow and any truncation shows.
    random = np.random.default_rng(0)
    sample = random.uniform(-170, 170, (2 * products.RUN, 64)) + random.uniform(
        -85, 85, (2 * products.RUN, 1)
    )
    sample = (sample.round() if rung == FLOAT16 else sample).astype(rung.dtype)
    try:
        product = products.cross(cupy.asarray(sample), tf32=rung == TF32).get()
    except cublas.CUBLASError:
        return None
    wide = sample.astype(np.float64)
    exact = wide.T @ wide
    norms = np.sqrt(exact.diagonal())
    errors = np.abs(product - exact) / np.outer(norms, norms)
    return replace(rung, error=float(np.sqrt(np.mean(errors**2)))) if errors.max() <= _WORST_ERROR else None
