import threading
from contextlib import nullcontext

import numpy as np
import pytest

from gpupca.backends import cuda
from tests.standin import installed
from tests.standin import machine as standin


@pytest.fixture(params=["standin", "gpu"])
def gpu(request):
    """The CUDA backend, active."""
    if request.param == "gpu" and not cuda.count():
        pytest.skip("no GPU")
    with nullcontext() if request.param == "gpu" else installed():
        backend = cuda.open_device(0)
        with backend.active():
            yield backend


@pytest.fixture
def machine():
    """The stand-in with two GPUs, for tests that inject faults."""
    with installed(gpus=2) as machine:
        yield machine


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [t.name for t in threading.enumerate() if t.name.startswith(("gpupca-copy", "gpupca-read"))]


@pytest.fixture
def traffic(gpu):
    """Runs a call, and gives its result and the bytes that went to the GPU and came back."""

    def counts():
        if standin.current:
            return np.array([standin.gpu().uploaded, standin.gpu().downloaded])
        counters = pytest.importorskip("hostcuda", reason="a real GPU counts no bytes").counters()
        return np.array([counters.get(f"bytes {way}", 0) for way in ("host to card", "card to host")])

    def measure(call):
        for dtype in np.float32, np.uint8:
            gpu.precisions(np.dtype(dtype))  # The self-tests' bytes are sent once in a process.
        before = counts()
        return call(), *(counts() - before)

    return measure
