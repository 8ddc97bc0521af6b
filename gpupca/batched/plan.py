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

    def blocks(self, group: Group, rows: slice, progress: Progress | None, row_bytes: int) -> Blocks:
        def read(span: slice) -> object:
            if progress:
                progress.advance((span.stop - span.start) * (rows.stop - rows.start) * row_bytes)
            return group.read(span, rows)

        return Blocks(read, Blocking(ROWS, self.size).spans(len(group.members)), self.n_threads)


def stored_bytes(batch: Batch) -> int:
    return sum(len(group.members) * group.rows for group in batch.groups) * batch.columns * batch.dtype.itemsize


def choose_backend(kind: devices.JobKind, batch: Batch, options: Options, cpu_seconds: float) -> Backend:
    return devices.choose(options.device, batch.card, devices.repays_gpu(kind, cpu_seconds, stored_bytes(batch)))


def fitting_backend(batch: Batch, options: Options) -> Backend:
    seconds = sum(4 * len(group.members) * fit_seconds(CPU, group.rows, batch.columns) for group in batch.groups)
    return choose_backend("batch-fit", batch, options, seconds)


def uploaded(batch: Batch, options: Options) -> tuple[Batch, Options]:
    """For a job that reads it twice: the batch on the card that will fit it, if it takes at most half the budget."""
    backend = fitting_backend(batch, options)
    if backend is batch.home or backend is CPU or isinstance(backend, MultiGpuBackend):
        return batch, options
    if stored_bytes(batch) > options.budget(backend) / 2 or not batch.dtype.isnative or batch.dtype.itemsize > 8:
        return batch, options

    def upload(group: Group) -> Group:
        stack = backend.xp.empty((len(group.members), group.rows, batch.columns), batch.dtype)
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
    """Each member takes `wide` bytes while it is prepared, and `held` for as long as its chunk lasts."""
    members, values = len(group.members), rows * batch.columns
    moved = group.copies or (batch.card is not None and backend is not batch.home)
    layout = StorageInfo(
        (members, values), batch.dtype.itemsize, None, (1, 1), False, not moved and backend is batch.home, 0
    )
    if moved and backend is CPU:  # The one before is still held while a chunk is read.
        held += 3 * values * batch.dtype.itemsize
    best = max(min(best, max(_LONGEST_READ, backend.block_bytes) / (values * batch.dtype.itemsize)), 1)
    step = max(min(backend.block_bytes // (8 * values), int(best), members), 1)
    machine = DeviceSpec.of(backend, options.threads, 0)
    memory = options.budget(backend, 2 * machine.n_threads * (step * wide + min(best, members) * held))
    step = max(min(step, int(memory / (2 * machine.n_threads * wide))), 1)
    needs, seconds = MemoryCost(2**16, step * wide, held, best), 4 * members * fit_seconds(backend, rows, batch.columns)
    size, n_threads, peak = fit_blocks(layout, ROWS, needs, machine._replace(memory=memory), seconds)
    if peak > memory:
        size, n_threads, peak = fit_blocks(layout, ROWS, needs, machine._replace(memory=memory, n_threads=1), seconds)
    return Plan(size, step, n_threads, peak, memory)
