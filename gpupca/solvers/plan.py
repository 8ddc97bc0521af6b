"""What each route would cost in time and memory, from the job's shape alone."""

import math
from functools import lru_cache
from typing import NamedTuple

from gpupca.backends.base import Backend, Speeds
from gpupca.solvers.lanczos import block_size, expected_steps, longest_basis
from gpupca.sources.base import COLUMNS, ROWS, Source

_DISK = 3e9  # bytes/s
_LANE_SECONDS = 5e-4  # the least work that repays a thread
_LARGE_BLOCK = 4e6  # values; the allocator reuses blocks of up to this size instead of mapping new pages
_LONGEST_SPARSE_BLOCK = 2**16  # rows or columns; one float32 sum runs over all of a block's


class Layout(NamedTuple):
    """How a matrix is stored."""

    shape: tuple[int, int]
    itemsize: int
    nonzeros: int | None
    grain: tuple[int, int]
    on_disk: bool
    on_card: bool
    turn_bytes: int
    remote: bool = False

    @classmethod
    def of(cls, s: Source) -> "Layout":
        on_card = s.device is not None
        return cls(s.shape, s.dtype.itemsize, s.nonzeros, s.grain, s.on_disk, on_card, s.turn_bytes, s.remote)

    @property
    def values(self) -> int:
        return self.shape[0] * self.shape[1] if self.nonzeros is None else self.nonzeros

    @property
    def bytes(self) -> int:
        return self.values * (self.itemsize + 4 * (self.nonzeros is not None))

    @property
    def card_bytes(self) -> int:
        """Of a copy on a card, where sparse values are floats."""
        if self.nonzeros is None:
            return self.bytes
        return self.values * (8 if self.itemsize <= 2 else 12) + 4 * max(self.shape)


class Machine(NamedTuple):
    speeds: Speeds
    lanes: int
    block_bytes: int
    largest_order: int
    memory: float

    @classmethod
    def of(cls, backend: Backend, threads: int | None, memory: float) -> "Machine":
        lanes = min(backend.lanes(), threads) if threads else backend.lanes()
        return cls(backend.speeds, lanes, backend.block_bytes, backend.largest_order, memory)


class Job(NamedTuple):
    layout: Layout
    components: int  # the most possible for a share
    by_share: bool
    float32: bool  # whether the ladder starts there
    cached: bool = False  # whether the blocks stay on the card after the first pass


class Route(NamedTuple):
    solver: str  # "covariance_eigh", "gram", "full" or "krylov"
    axis: int
    size: int  # of a block, along the axis
    lanes: int
    passes: float
    seconds: float
    bytes: float  # peak working memory; above the machine's if the route does not fit
    block: int = 0  # Krylov's vectors per pass
    capacity: int = 0  # and in all


class Needs(NamedTuple):
    """A pass's memory: `fixed + lanes * (per_lane + size * per_line)` bytes."""

    fixed: float
    per_lane: float
    per_line: float
    best_size: float


def cut_to_fit(layout: Layout, axis: int, needs: Needs, machine: Machine, seconds: float) -> tuple[int, int, float]:
    """The block size, lanes and bytes of the best pass that fits, or of the smallest if none does."""
    length, order = layout.shape[axis], layout.shape[1 - axis]
    staged = layout.on_disk or (machine.speeds.transfer < math.inf and not layout.on_card)
    per_line = needs.per_line + (4 * layout.bytes / max(length, 1) if staged else 0)
    grain = layout.grain[axis] if layout.grain[axis] < length or layout.on_disk else 1
    best = max(needs.best_size, grain, 2**20 / (order * layout.itemsize) if layout.on_disk else 1)
    lanes = max(min(machine.lanes, int(seconds / _LANE_SECONDS), length // grain), 1)
    while True:
        room = ((machine.memory - needs.fixed) / lanes - needs.per_lane) / per_line
        if lanes == 1 or room >= min(best, length / lanes) / 8:
            break
        lanes -= 1
    size = max(min(best, room, length), 1)
    size = max(math.ceil(length / (lanes * math.ceil(length / (lanes * int(size)) or 1))), 1)  # even shares
    if grain <= size < length:
        size -= size % grain
    return size, lanes, needs.fixed + lanes * (needs.per_lane + size * per_line)


def reading_seconds(layout: Layout, axis: int, size: int, speeds: Speeds) -> float:
    """To deliver every block once."""
    again = max(min(layout.grain[axis], layout.shape[axis]) / size, 1)
    if layout.turn_bytes:
        again = 1
    if layout.remote:  # Dask shuffles the chunks instead.
        again = min(again, 3)
    rate = _DISK if layout.on_disk else 8 * speeds.memory
    return layout.bytes * (again / rate + (0 if layout.on_card else 1 / speeds.transfer))


def _passes_seconds(job: Job, axis: int, size: int, speeds: Speeds, passes: float) -> float:
    later = job.layout._replace(on_disk=False, on_card=True) if job.cached else job.layout
    return reading_seconds(job.layout, axis, size, speeds) + (passes - 1) * reading_seconds(later, axis, size, speeds)


@lru_cache(maxsize=64)
def routes(job: Job, machine: Machine) -> tuple[Route, ...]:
    """Every solver from both sides, quickest first."""
    every = (cost(job, machine, axis) for cost in (_products, _qr, _krylov) for axis in (ROWS, COLUMNS))
    return tuple(sorted(every, key=lambda route: route.seconds))


def _common_bytes(job: Job, axis: int) -> float:
    """The columns' moments, and a sparse matrix turned to be cut across its grain."""
    layout = job.layout
    return 64 * layout.shape[1] + (layout.turn_bytes if layout.grain[axis] > 1 else 0)


def _flops(job: Job, speeds: Speeds) -> float:
    return speeds.float32 if job.float32 else speeds.float64


def _direct(
    solver: str, job: Job, machine: Machine, axis: int, needs: Needs, arithmetic: float, factorising: float
) -> Route:
    layout, speeds = job.layout, machine.speeds
    length, order = layout.shape[axis], layout.shape[1 - axis]
    arithmetic += length * order * (4 if job.float32 else 8) / speeds.memory
    size, lanes, peak = cut_to_fit(layout, axis, needs, machine, arithmetic)
    passes = 1 if axis == ROWS else 2
    seconds = arithmetic + factorising + _passes_seconds(job, axis, size, speeds, passes)
    if axis == COLUMNS:
        seconds += 1e-4 + 2 * layout.values * (job.components / (4 if job.by_share else 1) + 16) / _flops(job, speeds)
    peak = max(peak, needs.fixed + 48 * order**2) if order <= machine.largest_order else math.inf
    return Route(solver, axis, size, lanes, passes, seconds, peak)


def _products(job: Job, machine: Machine, axis: int) -> Route:
    (length, order), speeds = (job.layout.shape[axis], job.layout.shape[1 - axis]), machine.speeds
    # A block must be long enough that adding its product to the total costs little beside making it.
    long_enough = min(16 * order, max(_LARGE_BLOCK / order, min(3 * order, 8192)))
    best = max(machine.block_bytes / (4 if job.float32 else 8) / order, long_enough)
    audited = job.float32 and speeds.transfer < math.inf  # Tensor cores' bias takes three more matrices to measure.
    needs = Needs(_common_bytes(job, axis), (48 if audited else 24) * order**2, 24 * order, best)
    symmetric = speeds.symmetric if job.float32 else max(speeds.symmetric, 0.5)  # Tensor cores skip float64.
    arithmetic = 2 * symmetric * length * order * (order + 100) / _flops(job, speeds)
    kept = job.components / order
    share = 0.7 if job.by_share else min(0.3 + 2 * kept, 1.2, 0.05 + 800 / order + 4 * kept)  # of a full eigh
    factorising = 2e-4 + order**2 * (300 / speeds.memory + share * order / speeds.eigh)
    return _direct("covariance_eigh" if axis == ROWS else "gram", job, machine, axis, needs, arithmetic, factorising)


def _qr(job: Job, machine: Machine, axis: int) -> Route:
    (length, order), speeds = (job.layout.shape[axis], job.layout.shape[1 - axis]), machine.speeds
    best = max(machine.block_bytes / 8 / order, min(16 * order, _LARGE_BLOCK / order), 2 * order)
    needs = Needs(_common_bytes(job, axis) + 24 * order**2, 32 * order**2, 40 * order, best)
    rank = min(length, order)
    arithmetic = 6 * length * order * (rank + 100) / speeds.float64
    factorising = (3e-4 if speeds.transfer == math.inf else 3e-3) + rank * order * (
        4 * rank / speeds.eigh + 2000 / speeds.memory
    )
    # SciPy's QR holds the interpreter's lock, so its own threads must do the sharing.
    return _direct("full", job, machine._replace(lanes=1), axis, needs, arithmetic, factorising)


def _krylov(job: Job, machine: Machine, axis: int) -> Route:
    layout, speeds = job.layout, machine.speeds
    length, order = layout.shape[axis], layout.shape[1 - axis]
    count = max(job.components // 16, 1) if job.by_share else job.components  # a guess: the iteration finds out
    block = block_size(count, order, layout.nonzeros is not None and not layout.on_disk)
    passes = expected_steps(count, block, 1e-4 if job.float32 else 1e-8) * (1 if layout.nonzeros is None else 1.5)
    if layout.nonzeros is None:
        width = 4 if job.float32 else 8
        moved = width if layout.itemsize == width else 2 * width  # bytes a value: a cast is one more sweep
        each = layout.values * (4 * block / (0.8 * _flops(job, speeds)) + moved / speeds.memory)
        best = max(machine.block_bytes / 4 / order, 512)
    else:
        each = layout.values * 4 * (block * (1 if job.float32 else 2) + 16) / speeds.sparse
        best = max(machine.block_bytes, 100 * order) * length / max(layout.values, length)
        best = min(best, max(_LONGEST_SPARSE_BLOCK, order))
    vector = 8 * order
    least = min((1 if job.by_share else count) + 3 * block, order)
    fixed = _common_bytes(job, axis) + vector * (least + 6 * block + (0 if job.by_share else count))
    needs = Needs(fixed, 3 * vector * block, 24 * layout.values / max(length, 1) + 16 * block, best)
    # Blocks get half of what is spare, and the basis the rest.
    half = machine._replace(
        memory=max((machine.memory + fixed) / 2, min(machine.memory, fixed + needs.per_lane + 2**16))
    )
    size, lanes, peak = cut_to_fit(layout, axis, needs, half, each)
    most = order if job.by_share else min(longest_basis(count, block) + 4 * count, order)
    spare = max(machine.memory - peak, 0) / (2 if job.by_share else 1)
    # Each vector also takes a row in five matrices of the basis's order.
    capacity = int(min(least + spare / (vector + 40 * min(most, least + (spare / 40) ** 0.5)), most))
    basis = min(capacity, passes * block)
    each += 5e-4 + order * basis * (6 * block / speeds.float64 + 8 / speeds.memory) + basis**3 / speeds.eigh
    passes += 1 if axis == ROWS else 2
    peak += vector * (capacity - least)
    seconds = passes * each + _passes_seconds(job, axis, size, speeds, passes)
    return Route("krylov", axis, size, lanes, passes, seconds, peak, block, capacity)
