"""The timings, which `python -m bench.gpu` runs under pytest-benchmark. Each result is logged as it comes."""

import os
import sys
import time
from contextlib import nullcontext

import numpy as np
import pytest

from bench.gpu import workloads
from bench.gpu.contenders import CONTENDERS, Case
from bench.gpu.records import log, tiny
from gpupca.backends import cuda
from tests.standin import installed

TINY = tiny()
ROUND_SECONDS = 1.5  # for all of a contender's warm rounds, if more than one fits


@pytest.fixture(scope="module")
def xp():
    with installed() if TINY else nullcontext():
        import cupy

        yield cupy


def timed(xp, benchmark, call):
    """The call's result, the seconds of its first run, and the median of the later ones."""

    def run():
        result = call()
        xp.cuda.Device().synchronize()
        return result

    xp.cuda.Device().synchronize()
    start = time.perf_counter()
    run()
    cold = time.perf_counter() - start
    result = benchmark.pedantic(run, rounds=1 if TINY else int(np.clip(ROUND_SECONDS / cold, 1 + (cold < 5), 9)))
    return result, cold, benchmark.stats["median"]


@pytest.mark.parametrize("limit", ["copy", "tf32", "upload"])
def test_limits(xp, benchmark, limit):
    import cupyx

    card, order = cuda.open_device(None), 64 if TINY else 2**14
    square = xp.random.default_rng(0).standard_normal((order, order), dtype=np.float32)
    if limit == "copy":
        work, call = 2 * square.nbytes, square.copy  # read and written
    elif limit == "tf32":
        rung = card.precisions(square.dtype)[0]
        work, call = 2 * order**3, lambda: card.syrk(square, rung)
    else:
        pinned = cupyx.empty_pinned(square.shape, dtype=square.dtype)
        work, call = square.nbytes, lambda: square.set(pinned)
    log(limit=limit, rate=work / timed(xp, benchmark, call)[2], card=card.describe())


@pytest.fixture(scope="module", params=workloads.WORKLOADS)
def problem(request, xp):
    workload = workloads.WORKLOADS[request.param]
    room = xp.cuda.runtime.memGetInfo()[0]
    if workload.on_host and hasattr(os, "sysconf"):
        room = min(room, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    share = 0.16 if workload.dtype == "int8" else 0.4  # It leaves room for the peers' float32 copy.
    workload = workload.tiny() if TINY else workload.within(share * room)
    X = workloads.make(xp, workload)
    exact = workloads.exact_pairs(xp, X)
    return request.param, workload, workloads.as_csr(xp, X) if workload.filled < 1 else X, exact


@pytest.mark.parametrize("contender", CONTENDERS)
def test_fit(xp, benchmark, problem, contender):
    name, workload, X, exact = problem
    row = {"workload": name, "contender": contender, "shape": workload.shape, "k": workload.k}
    log(**row, status="failed: did not finish")  # stands if the process is stopped or crashes
    xp.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    try:
        pairs, cold, warm = timed(xp, benchmark, CONTENDERS[contender](Case(xp, X, workload.k, TINY, workload.scores)))
    except pytest.skip.Exception as reason:
        log(**row, status=f"skipped: {reason}")
        raise
    except Exception as error:
        log(**row, status=f"failed: {type(error).__name__}: {' '.join(str(error).split())[:120]}")
        raise
    variances, axes = (on_host(xp, array) for array in pairs)
    if workload.scores:  # Those stand in the variances' place, and are judged by their own.
        variances = variances.var(axis=0, ddof=1, dtype=np.float64)
    error, axis_error = workloads.errors(variances, axes, *exact)
    log(**row, status="ok", cold=cold, warm=warm, error=error, axis_error=axis_error, work=workload.work)


def on_host(xp, array):
    return array.get() if isinstance(array, xp.ndarray) else np.asarray(array.cpu() if hasattr(array, "cpu") else array)
