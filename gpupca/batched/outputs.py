"""Where a batch's scores go: arrays of the input's kind, the caller's array, or a .npy file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from gpupca._types import Array, DType
from gpupca.batched.inputs import Batch, home_of
from gpupca.files import atomic
from gpupca.inputs.overlap import Guard
from gpupca.sources import tensors
from gpupca.sources.npy import NpySink


def like_input(stacks: list[Array], batch: Batch) -> Any:
    """From one stack for each group to one array with the batch's leading axes, or to a list."""
    if batch.lengths is None:
        return tensors.rewrap(stacks[0].reshape(*batch.shape, *stacks[0].shape[1:]), batch.like)
    each = {
        member: stack[at, : group.length(at)]
        for group, stack in zip(batch.groups, stacks, strict=True)
        for at, member in enumerate(group.members.tolist())
    }
    plain = type(batch.like) is np.ndarray
    return [each[at] if plain else tensors.rewrap(each[at], batch.like) for at in range(batch.size)]


@contextmanager
def opened(out: Any, batch: Batch, width: int, dtype: DType) -> Iterator[Any]:
    """`out` as a stack, of which `[:, rows][members]` can be set."""
    if batch.lengths is not None:
        raise ValueError("A list of matrices gives a list of results, which out cannot hold. Leave it out.")
    Guard(out).check(batch.given)
    shape = (*batch.shape, batch.groups[0].rows, width)
    if not isinstance(out, (str, os.PathLike)):
        target = _checked(out, shape)
        with home_of(tensors.device_id(target)).active():
            target = target.reshape(batch.size, *shape[-2:])
        yield target
        return
    path = Path(out)
    if path.suffix.lower() != ".npy":
        raise ValueError(f"Cannot write {path}: a batch's results have three or more axes. End its name with .npy.")
    with atomic(path) as draft, draft.open("wb") as file:
        yield _Rows(_StackFile(file, shape, dtype), slice(0, shape[-2]))


def _checked(out: Any, shape: tuple[int, ...]) -> Array:
    target = tensors.writable(out)
    is_contiguous = hasattr(target, "flags") and target.flags.c_contiguous
    if not is_contiguous or target.shape != shape or target.dtype.kind != "f":
        raise ValueError(f"out must be a .npy path, or a float array in C order of shape {shape}.")
    return target


class _StackFile(NpySink):
    """The members' rows, one after another, under the header of the whole stack."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: DType) -> None:
        self.shape = shape
        super().__init__(file, shape[-1], dtype)

    def write_header(self) -> None:
        header = {"descr": npy.dtype_to_descr(self.dtype), "fortran_order": False, "shape": self.shape}
        npy.write_array_header_1_0(self._file, header)


@dataclass(frozen=True)
class _Rows:
    """Some rows of every member of the file."""

    file: _StackFile
    rows: slice

    @property
    def dtype(self) -> DType:
        return self.file.dtype

    def __getitem__(self, key: tuple[slice, slice]) -> "_Rows":
        return replace(self, rows=key[1])

    def __setitem__(self, members: slice, piece: Array) -> None:
        length = self.file.shape[-2]
        runs = piece.reshape(1, -1, piece.shape[2]) if piece.shape[1] == length else piece
        for member, run in enumerate(runs, members.start):
            start = member * length + self.rows.start
            self.file[slice(start, start + len(run))] = run
