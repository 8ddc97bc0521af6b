import zlib
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

from gpupca.backends import cuda
from tests import standin

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

QUICK_CASES = 2


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=f"run {QUICK_CASES} cases of each test that is not slow")


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config, items):
    """The sample goes by a checksum of each case's name, so it is fixed, and favours no parameter's first value."""
    if not config.getoption("--quick"):
        return
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if not item.get_closest_marker("slow") and not needs_absent_gpu(item):
            cases[item.parent, item.originalname].append(item)
    sample = {item for group in cases.values() for item in group[:QUICK_CASES]}
    config.hook.pytest_deselected(items=[item for item in items if item not in sample])
    items[:] = [item for item in items if item in sample]


def needs_absent_gpu(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, str) and value == "gpu" for value in parameters) and not cuda.count()


@pytest.fixture(params=["cpu", "standin", "gpu"])
def device(request):
    """The `device` argument for the CPU, the strict stand-in for CuPy, and a real GPU where there is one."""
    if request.param == "standin":
        with standin.installed():
            yield "cuda"
    elif request.param == "gpu" and not cuda.count():
        pytest.skip("no GPU")
    else:
        yield "cpu" if request.param == "cpu" else "cuda"
