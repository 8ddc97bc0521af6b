"""Several matrices read as one, each below the last."""

import sys
from collections.abc import Sequence

import numpy as np

from gpupca._types import Array, DType, is_long, is_sparse
from gpupca.backends.cpu import CPU
from gpupca.sources.base import ROWS, Names, Source, overlaps, spans_of
from gpupca.sources.csr import dense
from gpupca.sources.integers import at_risk, refuse_rounded


def stack(pieces: Sequence[Array]) -> Array:
    """Join blocks of rows. The result is sparse only if they all are."""
    if len(pieces) == 1:
        return pieces[0]
    dtype = np.result_type(*{piece.dtype for piece in pieces})
    for piece in pieces:
        check_conversion("A chunk or shard", piece, dtype)
    if all(is_sparse(piece) for piece in pieces):
        library = "scipy.sparse" if isinstance(pieces[0].data, np.ndarray) else "cupyx.scipy.sparse"
        return sys.modules[library].vstack(pieces, format="csr")
    return np.concatenate([dense(piece) for piece in pieces])  # NumPy hands CuPy's arrays to CuPy.


def check_conversion(where: str, block: Array, dtype: DType) -> None:
    """Refuse a block of integers that would lose digits which matter, beside blocks that make it `dtype`."""
    if is_long(block.dtype) and not is_long(dtype):
        values = CPU.to_host(block.data[:, None] if is_sparse(block) else block)
        for column in at_risk(values.astype(np.float64)):
            refuse_rounded(where, values[:, column])


class Shards(Source):
    def __init__(self, parts: Sequence[Source], feature_names: Names = None) -> None:
        first = parts[0]
        for index, part in enumerate(parts):
            if part.shape[1] != first.shape[1]:
                raise ValueError(
                    f"Shard {index} has {part.shape[1]} columns, but shard 0 has {first.shape[1]}. "
                    "Give shards that hold the same features."
                )
            if part.device_id != first.device_id:
                raise ValueError(f"Shard {index} is not on the same device as shard 0. Move them to one device.")
        self.parts = [part for part in parts if part.shape[0]] or [first]
        self._spans = spans_of(part.shape[0] for part in self.parts)
        self.shape = (self._spans[-1].stop, first.shape[1])
        self.dtype = np.result_type(*{part.dtype for part in self.parts})
        self.feature_names = feature_names or first.feature_names
        self.device_id = first.device_id
        joins = self.device_id is None and len(self.parts) > 1 and any(part.nonzeros is None for part in self.parts)
        self.on_disk = joins or any(part.on_disk for part in parts)  # To join dense blocks takes a copy too.
        self.chunk_shape = (max(part.chunk_shape[0] for part in parts), max(part.chunk_shape[1] for part in parts))
        if all(part.nonzeros is not None for part in self.parts):
            self.nonzeros = sum(part.nonzeros or 0 for part in self.parts)

    def indptr(self, axis: int) -> Array | None:
        each: list[Array] = [part.indptr(axis) for part in self.parts]
        if any(indptr is None for indptr in each):
            return None
        return np.concatenate([[0], *map(np.diff, each)]).cumsum() if axis == ROWS else sum(each)

    def read(self, rows: slice, columns: slice) -> Array:
        pieces = []
        for index, part in overlaps(self._spans, rows):
            piece = self.parts[index].read(part, columns)
            check_conversion(f"Shard {index}", piece, self.dtype)
            pieces.append(piece if self.nonzeros is not None else dense(piece))
        return stack(pieces)
