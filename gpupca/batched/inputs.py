"""From whatever a user passes to groups of members that can be read as stacks."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from gpupca._types import Array, DType, check_real, is_long, is_sparse
from gpupca.backends import devices
from gpupca.backends.protocol import Backend
from gpupca.errors import BadValue, Message
from gpupca.inputs.arrays import as_array, is_dask_frame, is_scan
from gpupca.inputs.opening import common_names, open_source
from gpupca.sources import tensors
from gpupca.sources.base import Source
from gpupca.sources.dataframe import library_of, names_of
from gpupca.sources.integers import check_digits

Read = Callable[[slice, slice], Array]  # some members' rows, as (members, rows, columns)
_PADDING = 1.25  # the most by which a group's longest member exceeds its shortest


@dataclass(frozen=True, eq=False)
class Group:
    """Members of one length, or padded with zeros to it."""

    members: Array  # their places in the flattened batch: a range, or an array on the host
    rows: int
    read: Read
    copies: bool  # whether reading takes memory
    lengths: Array | None = None  # of the members, where some are padded
    in_place: bool = False  # whether a member that is read alone needs no copy, though a stack does

    def length(self, at: int) -> int:
        return self.rows if self.lengths is None else int(self.lengths[at])


@dataclass(frozen=True, eq=False)
class Batch:
    shape: tuple[int, ...]  # the leading axes
    n_features: int
    dtype: DType
    device_id: int | None
    groups: Sequence[Group]
    like: Any = None  # an array of the kind that results are to be
    lengths: Array = None  # of each member of a list
    names: tuple[str, ...] | None = None  # of the columns
    given: Any = None  # what the user passed

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def max_rows(self) -> int:
        return max(group.rows for group in self.groups)

    @property
    def row_bytes(self) -> int:
        return self.n_features * self.dtype.itemsize

    @property
    def bytes(self) -> int:
        return sum(len(group.members) * group.rows for group in self.groups) * self.row_bytes

    @property
    def backend(self) -> Backend:
        return devices.backend_of(self.device_id)

    def index(self, member: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(member, self.shape)))


class BadMember(BadValue):
    """A NaN or an infinity, with its member's index along the leading axes."""

    def __init__(self, value: float, row: int, column: int, member: tuple[int, ...]) -> None:
        super().__init__(value, row, column)
        self.member = member
        self.args = value, row, column, member

    def __str__(self) -> str:
        return Message(f"{member_name(self.member)}: ", super().__str__())


def member_name(index: tuple[int, ...]) -> str:
    return f"Member {index[0] if len(index) == 1 else index}"


def as_index(members: Array) -> Any:
    """A range as a slice, which selects without a copy."""
    return slice(members.start, members.stop) if isinstance(members, range) else members


def open_batch(data: Any) -> Batch:
    if isinstance(data, (str, os.PathLike)) or is_scan(data):
        return _from_file(data)
    is_list = isinstance(data, (list, tuple)) and data and len(_array(data[0], "Member 0").shape) == 2
    if is_list:
        batch = _from_list([_array(part, f"Member {at}") for at, part in enumerate(data)], data[0])
    else:
        batch = _from_array(_array(data, "The input"), data)
    return replace(batch, names=common_names(list(map(_names, data if is_list else [data])), "Member"), given=data)


def _names(member: Any) -> tuple[str, ...] | None:
    framed = type(member) is not np.ndarray and (library_of(member) or is_dask_frame(member))
    return names_of(member) if framed else None


def open_weights(weights: Any, batch: Batch) -> Sequence[Group | None]:
    """For each of the batch's groups, its weights, read as matrices of one column."""
    if weights is None:
        return [None] * len(batch.groups)
    is_list = batch.lengths is not None and isinstance(weights, (list, tuple))
    if is_list and weights and _array(weights[0], "sample_weight").shape:
        parts = [_array(part, f"sample_weight[{index}]") for index, part in enumerate(weights)]
        if len(parts) != batch.size:
            raise ValueError(f"sample_weight is for {len(parts)} members, but the input has {batch.size}.")
        for index, (part, rows) in enumerate(zip(parts, batch.lengths.tolist(), strict=True)):
            if part.shape != (rows,):
                raise ValueError(f"sample_weight[{index}] has shape {part.shape}, but that member has {rows} rows.")
        return _from_list([part[:, None] for part in parts], None, "sample_weight").groups
    array = _array(weights, "sample_weight")
    rows = batch.max_rows
    if len(batch.groups) > 1 or batch.groups[0].lengths is not None:
        raise ValueError("The members have different numbers of rows, so sample_weight must be a list: one array each.")
    if tuple(array.shape) not in ((*batch.shape, rows), (rows,), ()):
        raise ValueError(
            f"sample_weight has shape {array.shape}, but must have one weight for each row of each member, "
            f"{(*batch.shape, rows)}, or weights that all members share, ({rows},)."
        )
    backend = devices.backend_of(tensors.device_id(array))
    with backend.active():
        shared = backend.xp.broadcast_to(array[:] if array.shape else array, (*batch.shape, rows))
    return _from_array(shared[..., None], None, "sample_weight").groups


class Member(Source):
    """One member, for an individual fit. Its rows of no weight are read as zeros."""

    def __init__(self, batch: Batch, group: Group, at: int, weights: Array | None) -> None:
        self.shape = (group.length(at), batch.n_features)
        self.dtype = batch.dtype
        self.device_id = batch.device_id
        self.on_disk = group.copies and not group.in_place
        self.chunk_shape = (1, batch.n_features if self.on_disk else min(batch.n_features, 128))
        self._read = partial(group.read, slice(at, at + 1))
        self._backend = batch.backend
        self._unused = None if weights is None or weights.all() else weights == 0

    def read(self, rows: slice, columns: slice) -> Array:
        block = self._read(rows)[0, :, columns]
        if self._unused is not None:
            with self._backend.active():
                block = block.copy()
                block[self._backend.asarray(self._unused[rows])] = 0
        return block


def _array(data: Any, name: str) -> Array:
    """A NumPy or CuPy array, or a dataset that can be sliced."""
    if type(data) is np.ndarray:
        return data
    if is_sparse(data):
        raise TypeError(f"{name} is sparse, but a batch is dense. Pass X.toarray(), or fit it with gpupca.PCA.")
    return as_array(data.compute() if is_dask_frame(data) else data)


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) < 2:
        raise ValueError(f"{name} has shape {shape}, but a batch is (..., samples, features), or a list of matrices.")
    if not math.prod(shape[:-2]) or not shape[-1]:
        raise ValueError(f"{name} has shape {shape}, but a batch needs at least one member and one feature.")


def _from_array(array: Array, like: Any, name: str = "The input") -> Batch:
    shape = tuple(array.shape)
    dtype = np.dtype(array.dtype)
    device_id = tensors.device_id(array)
    _check_shape(shape, name)
    check_real(dtype, name)
    leading = shape[:-2]
    size = math.prod(leading)
    in_memory = hasattr(array, "strides")
    if in_memory and (len(shape) == 2 or array.flags.c_contiguous):
        with devices.backend_of(device_id).active():
            array = array.reshape(size, *shape[-2:])

    def read(members: slice, rows: slice) -> Array:
        if len(array.shape) == 3:
            return array[members, rows]
        # To merge the leading axes would copy the whole.
        places = np.unravel_index(np.arange(members.start, members.stop), leading or (1,))[: len(leading)]
        if in_memory:
            with devices.backend_of(device_id).active():
                return array[(*places, rows)]
        return np.stack([array[(*place, rows)] for place in zip(*places, strict=True)] or [array[rows]])

    group = Group(range(size), shape[-2], read, not in_memory or len(array.shape) > 3)
    return Batch(leading, shape[-1], dtype, device_id, [group], like)


def _from_file(data: Any) -> Batch:
    from gpupca.io import Scan, scan

    found = data if isinstance(data, Scan) else scan(data)
    if found.image_shape is None or any(part.table.image_shape != found.image_shape for part in found.parts):
        raise ValueError(
            f"{found.paths[0]} is not read as a stack of matrices. A batch needs whole arrays of one shape, with 3 or "
            "more axes: (..., samples, features)."
        )
    source = open_source(found)
    shape = (source.shape[0], *found.image_shape)
    n, d = shape[-2:]
    per_row = math.prod(shape[1:-2])  # members in one row of the file

    def read(members: slice, rows: slice) -> Array:
        if per_row == 1:
            block = source.read(members, slice(rows.start * d, rows.stop * d))
        else:
            places = (divmod(member, per_row) for member in range(members.start, members.stop))
            spans = ((row, slice((at * n + rows.start) * d, (at * n + rows.stop) * d)) for row, at in places)
            block = np.concatenate([source.read(slice(row, row + 1), columns) for row, columns in spans])
        return block.reshape(members.stop - members.start, rows.stop - rows.start, d)

    group = Group(range(math.prod(shape[:-2])), n, read, True)
    return Batch(shape[:-2], d, source.dtype, None, [group], given=found)


def _from_list(parts: list[Array], like: Any, name: str = "The input") -> Batch:
    columns = parts[0].shape[1]
    device_id = tensors.device_id(parts[0])
    _check_shape(parts[0].shape, "Member 0")
    for index, part in enumerate(parts):
        if len(part.shape) != 2 or part.shape[1] != columns:
            raise ValueError(
                f"Member {index} has shape {part.shape}, but member 0 has {columns} features. Members may differ only "
                "in their number of rows."
            )
        if (type(part) is not type(parts[0]) or device_id is not None) and tensors.device_id(part) != device_id:
            raise ValueError(f"Member {index} is not on the same device as member 0. Move them all to one.")
    dtypes = {np.dtype(part.dtype) for part in parts}
    for dtype in dtypes:
        check_real(dtype, name)
    dtype = reduce(np.promote_types, dtypes)
    lengths = np.array([part.shape[0] for part in parts])
    for part in parts if any(map(is_long, dtypes)) and not is_long(dtype) else ():
        if is_long(part.dtype):
            check_digits(tensors.to_host(part[:]))
    # Members of like length go together, so that padding stays a small part of the work.
    sizes = (np.log(np.maximum(lengths, 8)) // math.log(_PADDING)).astype(int)
    groups = []
    in_place = len(dtypes) == 1 and all(hasattr(part, "strides") for part in parts)
    for members in (np.flatnonzero(sizes == size) for size in np.unique(sizes)):
        own = lengths[members]
        read = partial(_padded, [parts[at] for at in members.tolist()], dtype, device_id)
        groups.append(Group(members, int(own.max()), read, True, None if own.min() == own.max() else own, in_place))
    return Batch((len(parts),), columns, dtype, device_id, groups, like, lengths)


def _padded(parts: list[Array], dtype: DType, device_id: int | None, members: slice, rows: slice) -> Array:
    chosen = parts[members]
    backend = devices.backend_of(device_id)
    if len(chosen) == 1 and rows.stop <= chosen[0].shape[0] and chosen[0].dtype == dtype:
        return chosen[0][rows][None]
    with backend.active():
        stack = backend.xp.zeros((len(chosen), rows.stop - rows.start, chosen[0].shape[1]), dtype)
        for at, part in enumerate(chosen):
            piece = part[rows]
            stack[at, : len(piece)] = piece
    return stack
