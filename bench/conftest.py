"""The `race` fixture, and the table that sets each contender's time beside its error."""

import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import pytest
from threadpoolctl import threadpool_info

OURS = "gpupca"
_RESULTS = defaultdict(dict)


class Result(NamedTuple):
    seconds: float
    error: float | None
    keeps_promise: bool


def pytest_addoption(parser):
    parser.addoption("--chart", help="draw the lead on each workload into this image file")


@pytest.fixture
def race(benchmark):
    """`race(workload, contender, call, error=None, tol=1e-4)` times `call`, and gives its result to `error`.

    The first contender after gpupca is the workload's baseline.
    """

    def run(workload, contender, call, error=None, tol=1e-4):
        started = time.perf_counter()
        result = call()
        once = time.perf_counter() - started
        measured = error and error(result)
        del result
        time.sleep(0.3)  # Threads of the contender before may still be spinning.
        benchmark.group = workload
        benchmark.pedantic(call, rounds=5 if once < 1 else 2 if once < 5 else 1, iterations=int(0.01 / once) + 1)
        _RESULTS[workload][contender] = Result(benchmark.stats["min"], measured, not measured or measured <= tol)

    return run


def _duration(seconds):
    return (
        f"{seconds:.2f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.3g} ms"
        if seconds >= 1e-3
        else f"{seconds * 1e6:.3g} µs"
    )


def pytest_terminal_summary(terminalreporter):
    if not _RESULTS:
        return
    write, leads = terminalreporter.write_line, []
    kernels = sorted(
        {f"{blas['architecture']} x {blas['num_threads']}" for blas in threadpool_info() if "architecture" in blas}
    )
    write(f"\nBLAS kernels: {', '.join(kernels)}. Best times; * breaks the accuracy promise.\n")
    write("| Workload | Contender | Time | Over gpupca | Error |\n|---|---|--:|--:|--:|")
    for workload, results in _RESULTS.items():
        ours = results.get(OURS)
        for contender, result in results.items():
            ratio = f"{result.seconds / ours.seconds:.2f}" if ours else ""
            error = "" if result.error is None else f"{result.error:.0e}{'' if result.keeps_promise else ' *'}"
            write(f"| {workload} | {contender} | {_duration(result.seconds)} | {ratio} | {error} |")
        right = [result.seconds for name, result in results.items() if OURS not in name and result.keeps_promise]
        if ours and right:
            leads.append(min(right) / ours.seconds)
    if leads:
        mean = statistics.geometric_mean(leads)
        write(f"\nOver the fastest peer that keeps the promise, on the {len(leads)} rows that have one: {mean:.2f}x")
    if path := terminalreporter.config.getoption("--chart"):
        from bench.chart import draw

        draw(_RESULTS, OURS, path)
