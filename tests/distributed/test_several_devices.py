"""Several GPUs in one process, on the stand-in for CuPy."""

import threading

import numpy as np
import pytest
import scipy.sparse as sp

from gpupca import PCA
from gpupca.backends import devices
from gpupca.backends.protocol import Blocks
from gpupca.errors import BadValue, DeviceError
from tests import standin
from tests.truth import assert_promise, known

TALL = (known(3000, 2.0 ** -np.arange(6), 12) + 100).astype(np.float32)
WIDE = (known(20, 2.0 ** -np.arange(6), 2000) + 100).astype(np.float32)
COUNTS = sp.csr_array(np.random.default_rng(0).poisson(0.3, (3000, 30)) * np.arange(1.0, 31))


@pytest.fixture
def machine():
    """Three GPUs with no tensor cores to test, so that a peak shows real work."""
    with standin.installed(3, capability=(6, 0)) as machine:
        yield machine


def busy(machine):
    return [gpu.id for gpu in machine.gpus if gpu.peak > 2000]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("X", "solver"),
    [(TALL, "covariance_eigh"), (TALL, "krylov"), (TALL, "full"), (WIDE, "gram"), (WIDE, "full"), (COUNTS, "krylov")],
)
def test_every_route_uses_every_device(machine, X, solver, weighted):
    weights = np.linspace(1, 3, X.shape[0]) if weighted else None
    pca = PCA(3, svd_solver=solver, device="cuda:all", memory="300KB").fit(X, sample_weight=weights)
    assert (pca.report_.device, busy(machine)) == ("cuda:0,1,2", [0, 1, 2])
    assert_promise(pca, X, weights=weights)
    assert (np.sum(pca.components_ * PCA(3, device="cpu").fit(X, None, weights).components_, axis=1) > 0.999).all()


@pytest.mark.parametrize("device", [[2, 1], ("cuda:2", "cuda:1"), "cuda:2,1"])
def test_a_list_of_devices(machine, device):
    pca = PCA(3, device=device, memory="100KB").fit(TALL)
    scores = pca.transform(TALL)
    assert (pca.report_.device, busy(machine)) == ("cuda:2,1", [1, 2])
    np.testing.assert_allclose(scores, (TALL - TALL.mean(axis=0, dtype=float)) @ pca.components_.T, atol=1e-4)
    np.testing.assert_array_equal(PCA(3, device=device, memory="100KB").fit(TALL).components_, pca.components_)


def test_a_stream_uses_them_too(machine):
    assert_promise(PCA(3, device="cuda:all", memory="200KB").fit(iter(np.split(TALL, 2))), TALL)
    assert busy(machine) == [0, 1, 2]


def test_data_on_a_device_stays_there(machine):
    with (gpu := devices.backend_of(1)).active():
        X = gpu.asarray(TALL)
    assert PCA(3, device="cuda:all").fit(X).report_.device == "cuda:1"


def test_only_precisions_that_all_have_are_used():
    with standin.installed(2) as machine:
        machine.gpus[1].capability = (6, 0)
        assert "float16" in [
            precision.name for precision in devices.choose("cuda:0", None, True).precisions(np.dtype("i1"))
        ]
        assert [precision.name for precision in devices.choose([0, 1], None, True).precisions(np.dtype("i1"))] == [
            "float32",
            "float64",
        ]


def test_a_nan_is_placed(machine):
    X = TALL.copy()
    X[2900, 4] = np.nan
    with pytest.raises(BadValue, match="row 2900, column 4"):
        PCA(3, device="cuda:all", memory="100KB").fit(X)


def test_a_failure_on_one_device_stops_the_others(machine):
    failed, seen = threading.Event(), []

    def work(backend, feed):
        if backend.name == "cuda:1":
            failed.set()
            raise KeyError("on the second GPU")
        failed.wait()
        seen.extend(span for span, _ in feed)

    blocks = Blocks(lambda span: TALL[span], [slice(row, row + 1) for row in range(3000)], 1)
    with pytest.raises(KeyError, match="second GPU"):
        devices.choose([0, 1], None, True).fold(blocks, work, None)
    assert len(seen) < 1500


@pytest.mark.parametrize(
    ("device", "error", "words"),
    [([], ValueError, "must list GPUs"), (["cpu"], ValueError, "must list GPUs"), ([0, 5], DeviceError, "cuda:5")],
)
def test_bad_lists(machine, device, error, words):
    with pytest.raises(error, match=words):
        PCA(3, device=device).fit(TALL)


def test_all_of_no_devices_says_why(machine):
    machine.driver = False
    with pytest.raises(DeviceError, match="No NVIDIA GPU"):
        PCA(3, device="cuda:all").fit(TALL)
