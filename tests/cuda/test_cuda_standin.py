"""The stand-in catches the mistakes that it exists to catch."""

import sys

import numpy as np
import pytest

from tests.standin import installed
from tests.standin.machine import Misuse


@pytest.fixture
def cupy(machine):
    return sys.modules["cupy"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda cupy, x: np.asarray(x),
        lambda cupy, x: x + np.ones(3),
        lambda cupy, x: x + np.array(1.0),
        lambda cupy, x: cupy.where(True, x, 0),
        lambda cupy, x: np.ones(3) * x,
        lambda cupy, x: np.ones(3) @ x,
        lambda cupy, x: cupy.sqrt([1.0]),
        lambda cupy, x: cupy.concatenate([x, np.ones(3)]),
        lambda cupy, x: range(x.argmax()),
        lambda cupy, x: x.max(initial=0),
    ],
)
def test_what_works_only_in_numpy_is_refused(cupy, mistake):
    with pytest.raises(TypeError):
        mistake(cupy, cupy.ones(3))


def test_devices_do_not_mix(cupy):
    x = cupy.ones(3)
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="current device"):
        x + 1


def test_a_copy_lands_only_at_a_wait(cupy):
    x, host, stream = cupy.zeros(2), np.ones(2), cupy.cuda.Stream(non_blocking=True)
    with pytest.raises(Misuse, match="did not wait"):
        x.set(host, stream=stream)
    stream.wait_event(cupy.cuda.get_current_stream().record())
    x.set(host, stream=stream)
    host[1] = 5
    assert x.tolist() == [0, 0]
    stream.record().synchronize()
    assert x.tolist() == [1, 5]
    x.set(np.ones(2), stream=stream)
    with pytest.raises(Misuse, match="freed"):
        stream.synchronize()


def test_factorisations_fail_silently(cupy):
    assert cupy.isfinite(cupy.linalg.cholesky(-cupy.eye(2))).all()


def test_everything_is_restored():
    def loaded():
        return {name: module for name, module in sys.modules.items() if "cupy" in name or ".cuda." in name}

    before = loaded()
    with installed():
        from gpupca.backends.cuda import open_device

        open_device(0)
    assert loaded() == before
