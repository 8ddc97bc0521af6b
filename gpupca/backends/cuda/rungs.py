"""The tensor-core rungs, and the self-test that a card must pass before one is used."""

from dataclasses import replace

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from gpupca.backends.base import FLOAT32, Array, Rung
from gpupca.backends.cuda import columns, products

TF32 = Rung("tf32", np.dtype(np.float32))
# Values on a grid, such as shifted 16-bit floats, round to TF32 with a bias. Two products avoid the rounding.
SPLIT = Rung("tf32x2", np.dtype(np.float32))
# For 8-bit data: float16 holds whole numbers up to 2,048, so each product is exact.
FLOAT16 = Rung("float16", np.dtype(np.float16))

_FIRST_CAPABILITY = {TF32: (8, 0), SPLIT: (8, 0), FLOAT16: (7, 0)}
_WORST_ERROR = 1e-4  # in any entry; beyond it, even well-conditioned data would have to climb
_SPLIT_WIDTH = 256  # narrower blocks are multiplied in float32 in less time than it takes to split them


def cross(block: Array, rung: Rung) -> Array:
    narrow = rung.name == SPLIT.name and block.shape[1] < _SPLIT_WIDTH
    return _multiply(block, FLOAT32 if narrow else rung)


def _multiply(block: Array, rung: Rung) -> Array:
    if rung.name != SPLIT.name:
        return products.cross(block, block, tf32=rung.name == TF32.name)
    high, low = columns.halves(block)
    product, mixed = products.cross(high, high, tf32=True), products.cross(high, low, tf32=True)
    product += mixed + mixed.T  # low.T @ low is as small as float32's own rounding
    return product


def tested(rung: Rung, capability: tuple[int, int]) -> Rung | None:
    """The rung with the error that it shows on the current card, or None if it is of no use there."""
    if capability < _FIRST_CAPABILITY[rung]:
        return None
    # Two full runs, with a factor common to all columns, so that sums grow and any truncation shows.
    random, shape = np.random.default_rng(0), (2 * products.RUN, 32)
    sample = random.uniform(-170, 170, shape) + random.uniform(-85, 85, (shape[0], 1))
    sample = (sample.round() if rung == FLOAT16 else sample).astype(rung.dtype)
    try:
        product = _multiply(cupy.asarray(sample), rung).get()
    except cublas.CUBLASError:
        return None
    wide = sample.astype(np.float64)
    exact = wide.T @ wide
    norms = np.sqrt(exact.diagonal())
    errors = np.abs(product - exact) / np.outer(norms, norms)
    return replace(rung, error=float(np.sqrt(np.mean(errors**2)))) if errors.max() <= _WORST_ERROR else None
