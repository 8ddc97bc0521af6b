import threading
from contextlib import nullcontext

import pytest

from gpupca.backends import cuda
from tests.standin import installed, kernels


def opened(kind):
    if kind == "gpu" and not cuda.count():
        pytest.skip("no GPU")
    if kind == "compiled" and not kernels.can_compile():
        pytest.skip("no C++ compiler with _Float16")
    with nullcontext() if kind == "gpu" else installed(compiled=kind == "compiled"):
        backend = cuda.open_device(0)
        with backend.active():
            yield backend


@pytest.fixture(params=["standin", "gpu"])
def card(request):
    """The CUDA backend, active."""
    yield from opened(request.param)


@pytest.fixture(params=["standin", "compiled", "gpu"])
def kernel_card(request):
    """`card`, and also the stand-in running the kernels' own source."""
    yield from opened(request.param)


@pytest.fixture
def machine():
    """The stand-in with two cards, for tests that inject faults."""
    with installed(cards=2) as machine:
        yield machine


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [t.name for t in threading.enumerate() if t.name.startswith(("gpupca-copy", "gpupca-read"))]
