"""Blocks reach the GPU, and pieces the host, whole, in order and in bounded memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

from gpupca.backends import cuda
from gpupca.backends.protocol import FLOAT32, Blocks

X = np.random.default_rng(0).integers(0, 100, (30_000, 40)).astype(np.float32)


def blocks(matrix, size, read=None):
    n = matrix.shape[0]
    return Blocks(read or matrix.__getitem__, [slice(i, min(i + size, n)) for i in range(0, n, size)], 1)


def collect(backend, feed):
    return [(span, block.copy()) for span, block in feed]


def doubled(backend, feed):
    return ((span, block * 2) for span, block in feed)


def scatter(backend, feed):
    precision = FLOAT32
    shift, total = backend.xp.zeros(40, dtype=np.float32), backend.xp.zeros((40, 40))
    for _, block in feed:
        if hasattr(block, "tocsr"):
            block = backend.matmul(block, backend.xp.eye(40, dtype=np.float32))
        total += backend.syrk(backend.shift_and_sum(block, shift, precision.dtype)[0], precision)
    return total


HOST = {
    "rows": X,
    "columns": np.asfortranarray(X),
    "strided": X[::-1, ::3],
    "long rows": X.reshape(10, -1),
    "bytes": X.astype(np.uint8),
    "bool": X > 50,
    "big-endian": X.astype(">i2"),
    "long double": X.astype(np.longdouble),
}


@pytest.mark.parametrize("pieces", [1, 2, 7])
@pytest.mark.parametrize("kind", HOST)
def test_host_blocks_arrive_in_order_and_narrow(gpu, kind, pieces):
    matrix = HOST[kind]
    given = blocks(matrix, -(-len(matrix) // pieces))
    spans, arrived = zip(*gpu.fold(given, collect, None), strict=True)
    assert list(spans) == given.spans
    assert arrived[0].itemsize == min(matrix.itemsize, 8)
    np.testing.assert_array_equal(np.concatenate([block.get() for block in arrived]), matrix)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32"])
def test_sparse_blocks_arrive(gpu, layout, dtype):
    dense = np.where(X[:4000] > 80, X[:4000], 0).astype(dtype)
    dense[:1000] = 0  # so that the first block is empty, and the later ones larger
    given = blocks(dense, 1000, lambda span: scipy.sparse.csr_array(dense[span]).asformat(layout))
    arrived = [block.get().toarray() for _, block in gpu.fold(given, collect, None)]
    np.testing.assert_array_equal(np.concatenate(arrived), dense)


def test_device_blocks_are_not_copied(gpu):
    resident = gpu.asarray(X)
    addresses = gpu.fold(blocks(resident, 10_000), lambda _, feed: [b.data.ptr for _, b in feed], None)
    assert addresses == [resident[i:].data.ptr for i in (0, 10_000, 20_000)]


@pytest.mark.parametrize("first", [0, 1])
def test_host_and_device_blocks_may_alternate(gpu, first):
    resident = gpu.asarray(X)
    given = blocks(X, 5000, lambda span: (X, resident)[(span.start // 5000 + first) % 2][span])
    np.testing.assert_array_equal(np.concatenate([b.get() for _, b in gpu.fold(given, collect, None)]), X)


class Pieces(dict):
    def __setitem__(self, span, piece):
        super().__setitem__(span.start, piece)


def test_pieces_reach_every_kind_of_sink(gpu, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float64, X.shape)
    sinks = [np.empty_like(X), np.empty_like(X, order="F"), mapped, gpu.xp.empty(X.shape, dtype=X.dtype)]
    for out in sinks:
        gpu.map(blocks(X, 7000), doubled, out)
        np.testing.assert_array_equal(gpu.to_host(out), 2 * X)
    gpu.map(blocks(X, 7000), doubled, kept := Pieces())
    np.testing.assert_array_equal(np.concatenate(list(kept.values())), 2 * X)


@pytest.mark.parametrize("where", ["host", "device", "sparse"])
def test_the_host_never_waits_for_a_value_inside_the_loop(machine, where):
    gpu = cuda.open_device(0)
    matrix = {"host": np.asarray, "device": gpu.asarray, "sparse": scipy.sparse.csr_array}[where](X)
    before = machine.gpus[0].waits
    total = gpu.fold(blocks(matrix, 5000), scatter, None)
    assert machine.gpus[0].waits == before
    np.testing.assert_allclose(total.get(), X.astype(float).T @ X, rtol=1e-6)


def test_an_output_on_the_device_is_complete_for_readers_on_any_stream(machine):
    gpu = cuda.open_device(0)
    out = gpu.xp.empty(X.shape, dtype=X.dtype)

    def work(backend, feed):
        yield from doubled(backend, feed)
        out.set(X)  # The stand-in queues only copies.

    gpu.map(blocks(gpu.asarray(X), 7000), work, out)
    assert not machine.gpus[0].null_stream.queue


def test_staging_takes_a_few_blocks_of_memory(machine):
    gpu, large = cuda.open_device(0), np.ones((12, 2**18), np.float32)
    block_bytes, reads, lead = large[0].nbytes, [], []

    def work(backend, feed):
        lead.extend(len(reads) - span.stop for span, _ in feed)

    gpu.fold(blocks(large, 1, lambda span: reads.append(span) or large[span]), work, None)
    assert machine.gpus[0].peak < 3.1 * block_bytes
    assert machine.pinned <= block_bytes
    assert max(lead) <= 3
    assert machine.gpus[0].used == 0


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("culprit", ["read", "work", "sink"])
def test_a_failure_stops_the_pipeline_promptly(gpu, failure, culprit):
    reads = []

    def step(name, span):
        if name == culprit and span.start == 300:
            raise failure("injected")

    def read(span):
        reads.append(span)
        step("read", span)
        return X[span]

    class Sink:
        def __setitem__(self, span, piece):
            step("sink", span)

    with pytest.raises(failure, match="injected"):
        gpu.map(blocks(X, 100, read), lambda _, feed: ((s, step("work", s) or b) for s, b in feed), Sink())
    assert len(reads) <= 8


def test_work_may_stop_early(gpu):
    first = gpu.fold(blocks(X, 100), lambda _, feed: next(feed)[1].get(), None)
    np.testing.assert_array_equal(first, X[:100])


def test_reads_overlap(gpu):
    both = threading.Barrier(2, timeout=20)

    def read(span):
        if span.start:
            both.wait()
        return X[span]

    assert len(gpu.fold(blocks(X, 10_000, read), collect, None)) == 3


@pytest.mark.parametrize("shortage", ["device", "pinned", "library"])
def test_out_of_memory_is_a_memory_error_that_frees_the_pool(machine, shortage):
    gpu, work = cuda.open_device(0), scatter
    if shortage == "device":
        machine.gpus[0].limit = X.nbytes // 2
    elif shortage == "pinned":
        machine.pinned_limit = 2**16
    else:

        def work(backend, feed):
            _held = next(feed)
            raise RuntimeError("CUSOLVER_STATUS_ALLOC_FAILED")

    with pytest.raises(MemoryError) as caught:
        gpu.fold(blocks(X, 6000), work, None)
    assert caught.value is not None and machine.gpus[0].used == 0  # even while the error is held
    assert machine.gpus[0].pool_freed
    machine.pinned_limit = np.inf
    np.testing.assert_allclose(gpu.fold(blocks(X, 1500), scatter, None).get(), X.astype(float).T @ X, 1e-6)


def test_free_memory_respects_the_pools_limit(machine):
    gpu = cuda.open_device(0)
    held = gpu.asarray(X)
    assert gpu.free_memory() == machine.gpus[0].memory - held.nbytes
    machine.gpus[0].limit = held.nbytes + 1000
    assert gpu.free_memory() == 1000


def test_two_devices_work_from_two_threads_on_data_from_either(machine):
    resident = cuda.open_device(0).asarray(np.repeat(X, 2, axis=1))[:, ::2]

    def run(index, matrix):
        gpu = cuda.open_device(index)
        total = gpu.fold(blocks(matrix, 4000), scatter, None)
        assert total.device.id == index
        return total.get()

    with ThreadPoolExecutor(2) as threads:
        for total in threads.map(run, [0, 1, 0, 1], [X, X, resident, resident]):
            np.testing.assert_allclose(total, X.astype(float).T @ X, rtol=1e-6)


def test_pieces_reach_an_array_on_another_device(machine):
    out = cuda.open_device(0).xp.empty(X.shape, dtype=X.dtype)
    cuda.open_device(1).map(blocks(X, 9000), doubled, out)
    np.testing.assert_array_equal(out.get(), 2 * X)


def test_work_runs_on_the_callers_stream(gpu):
    with gpu.xp.cuda.Stream(non_blocking=True):
        gpu.map(blocks(X, 7000), doubled, out := np.empty_like(X))
    np.testing.assert_array_equal(out, 2 * X)
