"""The device, and how many members to take at a time within the memory budget."""

from dataclasses import replace
from typing import NamedTuple

from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.multi_gpu import MultiGpuBackend
from gpupca.backends.protocol import Backend, Blocks
from gpupca.batched.inputs import Batch, Group
from gpupca.options import Options
from gpupca.progress import Progress
from gpupca.solvers.costs import DeviceSpec, MemoryCost, fit_blocks
from gpupca.sources.base import ROWS, Blocking, StorageInfo

_LONGEST_READ = 2**25  # bytes, unless the backend likes larger blocks


class Plan(NamedTuple):
    size: int  # members in a chunk
    step: int  # of those, how many are held as float64 at once
    n_threads: int
    bytes: float  # peak working memory; above `memory` if not even one member fits
    memory: float
    row_bytes: int

    def blocks(self, group: Group, rows: slice, progress: Progress | None) -> Blocks:
        def read(span: slice) -> object:
            if progress:
                progress.advance((span.stop - span.start) * (rows.stop - rows.start) * self.row_bytes)
            return group.read(span, rows)

        return Blocks(read, Blocking(ROWS, self.size).spans(len(group.members)), self.n_threads)


def choose_backend(kind: devices.JobKind, batch: Batch, options: Options, cpu_seconds: float) -> Backend:
    return devices.choose(options.device, batch.device_id, devices.repays_gpu(kind, cpu_seconds, batch.bytes))


def fitting_backend(batch: Batch, options: Options) -> Backend:
    seconds = sum(4 * len(group.members) * fit_seconds(CPU, group.rows, batch.n_features) for group in batch.groups)
    return choose_backend("batch-fit", batch, options, seconds)


def uploaded(batch: Batch, options: Options) -> tuple[Batch, Options]:
    """For a job that reads it twice: the batch on the GPU that will fit it, if it takes at most half the budget."""
    backend = fitting_backend(batch, options)
    if backend is batch.backend or backend is CPU or isinstance(backend, MultiGpuBackend):
        return batch, options
    if batch.bytes > options.budget(backend) / 2 or not batch.dtype.isnative or batch.dtype.itemsize > 8:
        return batch, options

    def upload(group: Group) -> Group:
        stack = backend.xp.empty((len(group.members), group.rows, batch.n_features), batch.dtype)
        spans = Blocking(ROWS, max(len(stack) // 16, 1)).spans(len(stack))
        backend.map(Blocks(lambda span: group.read(span, slice(0, group.rows)), spans, 1), lambda _, feed: feed, stack)
        return replace(group, read=lambda members, rows: stack[members, rows], copies=False)

    try:
        with backend.active():
            groups = [upload(group) if group.rows else group for group in batch.groups]
    except MemoryError:  # Another program has taken the room.
        return batch, options
    return replace(batch, groups=groups), replace(options, device=backend.name, memory_fraction=0.5)


def fit_seconds(backend: Backend, n: int, d: int) -> float:
    """For one member's products."""
    return n * d * (min(n, d) / backend.speeds.float64 + 16 / backend.speeds.memory)


def make_plan(
    backend: Backend, options: Options, batch: Batch, group: Group, rows: int, wide: float, held: float, best: float
) -> Plan:
    """A member takes `wide` bytes while it is preprocessed, and `held` while its chunk lasts. `best` make a chunk."""
    n_members = len(group.members)
    n_values = rows * batch.n_features
    member_bytes = rows * batch.row_bytes
    is_copied = group.copies or (batch.device_id is not None and backend is not batch.backend)
    is_resident = not is_copied and backend is batch.backend
    storage = StorageInfo((n_members, n_values), batch.dtype.itemsize, None, (1, 1), False, is_resident, 0)
    if is_copied and backend is CPU:  # The one before is still held while a chunk is read.
        held += 3 * member_bytes
    best = max(min(best, max(_LONGEST_READ, backend.block_bytes) / member_bytes), 1)
    step = max(min(backend.block_bytes // (8 * n_values), int(best), n_members), 1)
    device = DeviceSpec.of(backend, options.threads, 0)
    memory = options.budget(backend, 2 * device.n_threads * (step * wide + min(best, n_members) * held))
    step = max(min(step, int(memory / (2 * device.n_threads * wide))), 1)
    cost = MemoryCost(2**16, step * wide, held, best)
    seconds = 4 * n_members * fit_seconds(backend, rows, batch.n_features)
    size, n_threads, peak = fit_blocks(storage, ROWS, cost, device._replace(memory=memory), seconds)
    if peak > memory:
        size, n_threads, peak = fit_blocks(storage, ROWS, cost, device._replace(memory=memory, n_threads=1), seconds)
    return Plan(size, step, n_threads, peak, memory, batch.row_bytes)
