"""Arrays, memmaps and anything else that can be sliced, such as h5py and Zarr datasets."""

import numpy as np

from gpupca._types import Array, check_real
from gpupca.sources.base import Source

_MEMORY_RUN = 2**9  # consecutive bytes that make a read efficient
_DISK_RUN = 2**14


def check_matrix(shape: tuple[int, ...], name: str = "The input") -> tuple[int, int]:
    if len(shape) < 2:
        raise ValueError(
            f"{name} has shape {shape}. Expected 2D array, got {len(shape)}D array instead. Reshape your data "
            "with X.reshape(-1, 1) if it is one feature, or X.reshape(1, -1) if it is one sample."
        )
    if len(shape) > 2:
        raise ValueError(
            f"{name} has shape {shape}, but PCA takes samples x features. Flatten each sample with "
            "X.reshape(len(X), -1), or fit one PCA per matrix with gpupca.BatchedPCA."
        )
    if not shape[1]:
        raise ValueError(f"{name} has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    return int(shape[0]), int(shape[1])


def contiguous_chunk_shape(shape: tuple[int, int], by_rows: bool, itemsize: int, seeks: bool) -> tuple[int, int]:
    run = (_DISK_RUN if seeks else _MEMORY_RUN) // itemsize
    return (1, min(shape[1], run)) if by_rows else (max(min(shape[0], run), 1), 1)


class ArraySource(Source):
    def __init__(self, array: Array, device_id: int | None = None) -> None:
        self.array = array
        self.device_id = device_id
        self.shape = check_matrix(tuple(array.shape))
        self.dtype = np.dtype(array.dtype)
        check_real(self.dtype)
        strides = getattr(array, "strides", None)
        self.on_disk = strides is None or isinstance(array, np.memmap)
        chunks = getattr(array, "chunks", None)
        by_rows = strides is None or abs(strides[0]) >= abs(strides[1])
        chunks = chunks or contiguous_chunk_shape(self.shape, by_rows, self.dtype.itemsize, seeks=self.on_disk)
        self.chunk_shape = (chunks[0], chunks[1])

    def read(self, rows: slice, columns: slice) -> Array:
        return self.array[rows, columns]

    def sample(self, count: int) -> list[Array]:
        if self.on_disk:
            return super().sample(count)
        return [self.array[:: (self.shape[0] // count) | 1]]  # An odd step does not lock onto alternating rows.
