import threading
from contextlib import nullcontext

import numpy as np
import pytest

from gpupca.backends import cuda
from tests.standin import installed
from tests.standin import machine as standin


@pytest.fixture(params=["standin", "gpu"])
def card(request):
    """The CUDA backend, active."""
    if request.param == "gpu" and not cuda.count():
        pytest.skip("no GPU")
    with nullcontext() if request.param == "gpu" else installed():
        backend = cuda.open_device(0)
        with backend.active():
            yield backend


@pytest.fixture
def machine():
    """The stand-in with two cards, for tests that inject faults."""
    with installed(cards=2) as machine:
        yield machine


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [t.name for t in threading.enumerate() if t.name.startswith(("gpupca-copy", "gpupca-read"))]


@pytest.fixture
def traffic(card):
    """Runs a call, and gives its result and the bytes that went to the card and came back."""

    def counts():
        if standin.current:
            return np.array([standin.card().uploaded, standin.card().downloaded])
        counters = pytest.importorskip("hostcuda", reason="a real card counts no bytes").counters()
        return np.array([counters.get(f"bytes {way}", 0) for way in ("host to card", "card to host")])

    def measure(call):
        for dtype in np.float32, np.uint8:
            card.precisions(np.dtype(dtype))  # The self-tests' bytes are sent once in a process.
        before = counts()
        return call(), *(counts() - before)

    return measure
