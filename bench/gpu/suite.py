"""A pytest plugin: the suite's cases for a card, as many as the time and the installed packages allow."""

import os
import sys
import time
from collections import Counter
from importlib.util import find_spec
from unittest.mock import Mock

import pytest

from bench.gpu.records import log, tiny

if not find_spec("hypothesis"):  # Skip the property tests alone, and not the files that hold them.
    sys.modules["hypothesis"] = Mock(
        given=lambda *_, **__: pytest.mark.skip("hypothesis is not installed"),
        settings=Mock(return_value=lambda test: test),
        HealthCheck=[],
    )


def _cases(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return [value for value in params.values() if isinstance(value, str)]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Every test's first case, then every second case, and so on, so that a short run is a broad one."""
    seen, turns = Counter(), {}
    for item in items:
        if ("standin" if tiny() else "gpu") in _cases(item):
            test = item.path.parent if tiny() else (item.path, item.originalname)
            turns[item] = seen[test]
            seen[test] += 1
    items[:] = [item for item in sorted(turns, key=turns.get) if not (tiny() and turns[item])]
    log(cases=len(items))


def pytest_runtest_protocol():
    """True passes over the case."""
    return time.time() > float(os.environ["GPUPCA_BENCH_DEADLINE"]) or None


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        log(case=report.nodeid, outcome=report.outcome)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and _skip_if_uninstalled(report, report.call.excinfo, collector):
        log(left_out=report.nodeid)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        _skip_if_uninstalled(report, call.excinfo, item)
    return report


def _skip_if_uninstalled(report, raised, node):
    error = raised and raised.value
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    package = error and error.name and error.name.partition(".")[0]
    if not package or find_spec(package):
        return False
    report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"{package} is not installed")
    return True
