"""device="auto" uses a GPU only where that helps, says when it cannot, and leaves the GPU as it found it."""

import sys
import warnings

import numpy as np
import pytest

import gpupca
from gpupca import PCA, BatchedPCA
from gpupca.backends import cuda, devices
from gpupca.backends.cpu import CPU
from tests.truth import assert_promise, known

X = known(20_000, np.arange(1, 65) ** -0.5, 64).astype(np.float32)


@pytest.fixture(autouse=True)
def nothing_is_set(monkeypatch):
    monkeypatch.delenv("GPUPCA_DEVICE", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices.warn_of_fallback.cache_clear()


@pytest.fixture
def always_repays(monkeypatch):
    monkeypatch.setattr(devices, "repays_gpu", lambda *_: True)


def test_a_job_must_repay_the_start_that_it_would_cause(machine, monkeypatch, tmp_path):
    def least_seconds(kind="fit"):
        return next(seconds for seconds in (0.05, 1, 5, 30) if devices.repays_gpu(kind, seconds, 0))

    monkeypatch.setattr(CPU, "n_threads", lambda: 2)
    with monkeypatch.context() as patch:
        patch.delenv("CUPY_CACHE_IN_MEMORY")
        patch.setenv("CUPY_CACHE_DIR", str(tmp_path))
        assert least_seconds() == 30  # The kernels have yet to be compiled.
        PCA(2, device="cuda").fit(X)
        assert (least_seconds(), least_seconds("transform")) == (0.05, 30)
        sys.modules["gpupca.backends.cuda.backend"].OPENED.clear()  # as in a new process
        assert least_seconds() == 5
        monkeypatch.setattr(CPU, "n_threads", lambda: 16)
        assert least_seconds() == 30


def test_a_broken_device_is_named_once_and_probed_once(machine, always_repays):
    machine.missing.add("cusolver")
    with pytest.warns(UserWarning, match="using the CPU.*libcusolver.*pip install") as caught:
        assert PCA(2).fit(X).report_.device == "cpu"
        machine.missing.clear()
        assert PCA(2).fit(X).report_.device == "cpu"
    assert len(caught) == 1


@pytest.mark.parametrize(("files", "visible", "warns"), [(1, None, True), (1, "", False), (0, None, False)])
def test_a_missing_driver_is_named_only_where_there_is_a_device(
    machine, always_repays, monkeypatch, tmp_path, files, visible, warns
):
    machine.driver = False
    monkeypatch.setattr(cuda, "_DEVICE_FILES", tmp_path)
    if files:
        (tmp_path / "nvidia0").touch()
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert PCA(2).fit(X).report_.device == "cpu"
    assert len(caught) == warns


def test_data_on_a_broken_device_is_refused(machine):
    data = sys.modules["cupy"].asarray(X)
    machine.missing.add("cusolver")
    with pytest.raises(gpupca.DeviceError, match="libcusolver"):
        PCA(2).fit(data)


JOBS = {
    "fit": lambda device: PCA(2, device=device).fit(X).transform(X[:5]),
    "fit_transform": lambda device: PCA(2, device=device).fit_transform(X),
    "stream": lambda device: PCA(2, device=device).fit(iter([X, X])).transform(X[:5]),
    "transform": lambda device: PCA(2, device="cpu").fit(X).set_params(device=device).transform(X),
    "batch": lambda device: BatchedPCA(2, device=device).fit_transform(X.reshape(10, -1, 64)),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("seen", [True, False])
def test_a_busy_device_leaves_the_job_to_the_cpu(machine, always_repays, monkeypatch, job, seen):
    gpu = cuda.open_device(0)
    machine.gpus[0].limit = 500
    if not seen:  # Another program takes the memory after the plan is made.
        monkeypatch.setattr(gpu, "free_memory", lambda: 2**33)
    with pytest.warns(UserWarning, match="using the CPU.*memory.*empty_cache"):
        found = JOBS[job]("auto")
    np.testing.assert_allclose(found, JOBS[job]("cpu"), atol=1e-4)
    with pytest.raises(MemoryError):
        JOBS[job]("cuda")


@pytest.mark.parametrize("job", JOBS)
def test_idle_memory_goes_back_to_the_driver(machine, job):
    machine.gpus[0].idle = 2**30
    JOBS[job]("cuda")
    assert machine.gpus[0].pool_freed


def test_cupys_own_users_keep_their_pool(machine):
    machine.gpus[0].idle = 2**30
    PCA(2).fit_transform(sys.modules["cupy"].asarray(X))
    assert not machine.gpus[0].pool_freed


def test_the_pool_is_empty_after_a_large_fit_of_host_data(gpu):
    pool = gpu.xp.get_default_memory_pool()
    PCA(2, device="cuda").fit_transform(np.tile(X, (5, 1)))
    assert pool.free_bytes() <= 2**24


def test_another_librarys_pool_is_not_taken_for_a_full_device(machine, monkeypatch):
    gpu, cupy = cuda.open_device(0), sys.modules["cupy"]
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (1000, gpu.total_memory))
    assert gpu.free_memory() == 1000
    monkeypatch.setattr(cupy.get_default_memory_pool, "used_bytes", lambda self: 0)
    assert gpu.free_memory() == gpu.total_memory // 4
    assert_promise(PCA(2, device="cuda").fit(X), X)


def test_telling_the_start_up_loads_no_cupy(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setitem(sys.modules, "gpupca.backends.cuda.backend", None)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "absent"))
    assert devices.startup_seconds("fit") == 20
