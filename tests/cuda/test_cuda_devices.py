"""Opening a GPU, and saying why it cannot be opened."""

import subprocess
import sys

import pytest

from gpupca.backends import cuda
from gpupca.errors import DeviceError
from tests.standin import installed


def assert_unusable(why):
    with pytest.raises(DeviceError, match=why) as caught:
        cuda.open_device(None)
    assert cuda.count() == 0
    assert str(caught.value) in cuda.describe()[0]


def test_importing_loads_no_array_library():
    code = "import sys, gpupca.sources.tensors as f; assert f.unwrap([1]) is None; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"cupy", "torch", "jax"} & set(loaded.split())


def test_no_cupy(machine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        patch.delitem(sys.modules, "gpupca.backends.cuda.backend", raising=False)
        assert_unusable(r'CuPy cannot be imported.*pip install "\.\[cuda12\]"')


def test_an_old_cupy_is_refused_before_any_kernel_runs(machine, monkeypatch):
    monkeypatch.setattr(sys.modules["cupy"], "__version__", "13.6.0")
    assert_unusable("14.2 or later, and this is 13.6.0")
    assert machine.gpus[0].peak == 0


def test_no_driver(machine):
    machine.driver = False
    assert_unusable("cudaErrorInsufficientDriver.*nvidia-smi")


@pytest.mark.parametrize("library", ["cublas", "cusolver", "nvrtc"])
def test_a_broken_toolkit(machine, library):
    machine.missing.add(library)
    assert_unusable(f"toolkit.*lib{library}.*pip install")


def test_a_full_device_can_be_opened_once_it_has_room(machine):
    machine.gpus[0].limit = 1
    assert_unusable("no free memory")
    machine.gpus[0].limit = 0
    assert cuda.count() == 2


@pytest.mark.parametrize("index", [2, -1])
def test_no_such_device(machine, index):
    with pytest.raises(DeviceError, match=f"no GPU cuda:{index}.*cuda:0, cuda:1"):
        cuda.open_device(index)


def test_the_current_device_is_the_default_and_is_opened_once(machine):
    import cupy

    with cupy.cuda.Device(1):
        assert cuda.open_device(None) is cuda.open_device(1)
    assert cuda.open_device(None).name == "cuda:0"


def test_describe_lists_memory_and_the_precisions_that_passed():
    with installed(2, memory=8 * 10**9) as machine:
        machine.gpus[1].tf32 = "unsupported"
        assert cuda.describe() == [
            "cuda:0: Stand-in, 8.0 of 8.0 GB free, precisions: float16, tf32, float32, float64",
            "cuda:1: Stand-in, 8.0 of 8.0 GB free, precisions: float16, float32, float64",
        ]


def test_the_planner_is_told_of_slow_float64_and_of_the_largest_order():
    with installed(capability=(8, 9), memory=8 * 2**30):
        small = cuda.open_device(0)
    with installed(capability=(9, 0), memory=80 * 2**30):
        large = cuda.open_device(0)
    assert small.speeds.float64 < small.speeds.float32 / 30
    assert large.speeds.float64 == large.speeds.float32
    assert 7 * 8 * small.largest_order**2 < 8 * 2**30
    assert small.largest_order < large.largest_order < 26_700
