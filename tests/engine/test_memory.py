"""`memory` is a bound, measured from NumPy's own record of its allocations."""

import re

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  Loaded now, so that its import is not counted.
import scipy.sparse as sp
from numpy.testing import assert_allclose

from gpupca import PCA, BudgetError
from gpupca.backends.cpu import Cpu
from gpupca.backends.cpu.memory import free_host_memory
from tests.truth import known, peak_of

MEMORY = 16_000_000
DEVIATIONS = [9, 7, 5, 3, 2]


def model_bytes(pca):
    return pca.model_.components.nbytes + 2 * pca.model_.mean.nbytes


@pytest.mark.parametrize("shape", [(400_000, 40), (200, 80_000), (4000, 4000)])
@pytest.mark.parametrize("order", "CF")
def test_a_file_four_times_the_budget(tmp_path, shape, order):
    np.save(tmp_path / "x.npy", np.asarray(known(shape[0], DEVIATIONS, shape[1]) + 1, np.float32, order))
    pca, peak = peak_of(lambda: PCA(4, memory=MEMORY, device="cpu").fit(tmp_path / "x.npy"))
    assert peak < MEMORY + model_bytes(pca)
    assert_allclose(pca.explained_variance_, np.square(DEVIATIONS[:4]), rtol=2e-4)
    assert peak_of(lambda: pca.transform(tmp_path / "x.npy", out=tmp_path / "scores.npy"))[1] < MEMORY
    assert_allclose(np.load(tmp_path / "scores.npy").std(axis=0, ddof=1, dtype=float), DEVIATIONS[:4], rtol=1e-4)
    assert peak_of(lambda: pca.inverse_transform(tmp_path / "scores.npy", out=tmp_path / "back.npy"))[1] < MEMORY
    assert np.load(tmp_path / "back.npy", "r").shape == shape


@pytest.mark.parametrize("shape", [(30_000, 200), (200, 30_000)])
@pytest.mark.parametrize(
    "parameters",
    [
        {"svd_solver": "full"},
        {"svd_solver": "krylov"},
        {"scale": True, "center": False},
        {"missing": "mean"},
        {"missing": "drop"},
    ],
)
def test_every_route_and_option(shape, parameters):
    X = known(shape[0], DEVIATIONS, shape[1]) + 1
    pca, peak = peak_of(lambda: PCA(4, memory=MEMORY, device="cpu", **parameters).fit(X))
    assert peak < MEMORY + model_bytes(pca)


@pytest.mark.parametrize("shape", [(300_000, 40), (200, 20_000)])
def test_a_stream(shape):
    X = known(shape[0], DEVIATIONS, shape[1])
    pca, peak = peak_of(lambda: PCA(4, memory=MEMORY, device="cpu").fit(iter(np.split(X, 20))))
    assert peak < MEMORY + model_bytes(pca)
    assert_allclose(pca.explained_variance_, np.square(DEVIATIONS[:4]))


def test_sparse_data_is_never_densified_whole():
    random = np.random.default_rng(0)
    X = sp.random_array((200_000, 5000), density=2e-3, format="csr", random_state=random)
    X.data /= 1 + X.indices
    assert peak_of(lambda: PCA(4, memory=MEMORY, device="cpu").fit(X))[1] < MEMORY


def test_a_refusal_comes_before_any_work():
    class ReadError:
        shape, dtype = (10**7, 10**6), np.dtype(float)

        def __getitem__(self, key):
            raise AssertionError("read before refusing")

    with pytest.raises(BudgetError, match="only memory=10MB is allowed"):
        PCA(4, memory="10MB").fit(ReadError())


@pytest.mark.parametrize("form", [np.asarray, lambda X: iter(np.split(X, 6))])
@pytest.mark.slow
def test_the_memory_that_a_refusal_asks_for_is_enough(form):
    X = known(300, DEVIATIONS, 3000)
    with pytest.raises(BudgetError, match="memory=100KB is allowed") as refusal:
        PCA(4, memory="100KB").fit(form(X))
    enough = re.search(r'memory="(.*?)"', str(refusal.value))[1]
    assert_allclose(PCA(4, memory=enough).fit(form(X)).explained_variance_, np.square(DEVIATIONS[:4]))


def test_a_model_that_cannot_be_held_is_refused_at_once():
    with pytest.raises(BudgetError, match="fewer components"):
        PCA().fit(np.broadcast_to(np.float32(0), (20_000, 100_000_000)))


@pytest.mark.parametrize("form", [sp.csr_array, lambda X: (X[at : at + 25_000] for at in range(0, 50_000, 25_000))])
def test_sparse_rows_of_very_uneven_length(form):
    random = np.random.default_rng(0)
    rest = sp.random_array((48_500, 2000), density=1e-3, random_state=random)
    X = sp.vstack([sp.csr_array(known(1500, DEVIATIONS, 2000) * 20), rest], format="csr")
    data = form(X) if form is sp.csr_array else iter(list(form(X)))
    pca, peak = peak_of(lambda: PCA(4, memory=MEMORY, device="cpu").fit(data))
    assert peak < MEMORY
    assert_allclose(pca.explained_variance_, 400 * np.square(DEVIATIONS[:4]) * 1499 / 49_999, rtol=1e-3)


@pytest.mark.parametrize("rank", [3, 59])
def test_null_axes_of_a_wide_model(rank):
    X = known(60, np.linspace(2, 1, rank), 50_000).astype(np.float32)
    pca, peak = peak_of(lambda: PCA(memory=MEMORY, device="cpu").fit(X))
    assert peak < MEMORY + model_bytes(pca)


@pytest.mark.parametrize("weighted", [True, False])
def test_weights_and_dropped_rows_make_no_array_of_floats_per_row(weighted):
    X, weights = known(2_500_000, [2, 1], 2), np.ones(2_500_000) if weighted else None
    pca = PCA(missing="raise" if weighted else "drop", memory="8MB", device="cpu")
    assert peak_of(lambda: pca.fit(X, sample_weight=weights))[1] < 8e6 + 2 * len(X)


def test_running_out_of_memory_shrinks_the_blocks(monkeypatch):
    syrk = Cpu.syrk

    def small_only(self, block, rung):
        if len(block) > 1000:
            raise MemoryError
        return syrk(self, block, rung)

    monkeypatch.setattr(Cpu, "syrk", small_only)
    pca = PCA(5, device="cpu").fit(known(30_000, DEVIATIONS, 20))
    assert_allclose(pca.explained_variance_, np.square(DEVIATIONS))


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/pod/job", "sys/fs/cgroup/pod", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job",
            "sys/fs/cgroup/memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_container_limit_counts(tmp_path, membership, folder, names):
    files = {"proc/self/cgroup": membership, f"{folder}/{names[0]}": "9000", f"{folder}/{names[1]}": "5000"}
    for name, text in (files | {f"{folder}/memory.stat": f"anon 4000\n{names[2]} 1000"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_host_memory(tmp_path) == 5000
