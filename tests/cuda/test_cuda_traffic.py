"""Host data crosses to the GPU once, and data on a GPU stays there."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

from gpupca import PCA, BatchedPCA, IncrementalPCA
from gpupca.backends import cuda
from tests.standin import installed
from tests.truth import assert_promise, known

X = (known(6000, np.arange(1, 101) ** -0.5, 120) + 3).astype(np.float32)
COUNTS = np.rint(np.maximum(X - 3, 0) * 30).astype(np.uint8)


def unsorted(matrix):
    order = np.random.default_rng(0).permutation(matrix.shape[1])
    matrix = sp.csr_array(matrix[:, order])
    return sp.csr_array((matrix.data, order[matrix.indices].astype(np.int32), matrix.indptr), matrix.shape)


FORMS = {
    "rows": lambda: X,
    "columns": lambda: np.asfortranarray(X),
    "wide": lambda: X.T.copy(),
    "csr": lambda: sp.csr_array(COUNTS.astype(np.float32)),
    "csc": lambda: sp.csc_array(COUNTS.astype(np.float32)),
    "wide csr": lambda: sp.csr_array(COUNTS.T.astype(np.float32)),
    "8-bit csr": lambda: sp.csr_array(COUNTS),
    "unsorted": lambda: unsorted(COUNTS.astype(np.float32)),
}


def size(data):
    return data.data.nbytes + data.indices.nbytes + data.indptr.nbytes if sp.issparse(data) else data.nbytes


def exact_scores(pca, data):
    return ((data.toarray() if sp.issparse(data) else data) - pca.model_.mean) @ pca.model_.components.T


@pytest.fixture(autouse=True)
def small_blocks(gpu, monkeypatch):
    """Or a job this small would be one block."""
    monkeypatch.setattr(gpu, "block_bytes", 2**17)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_fit_transform_sends_host_data_once(traffic, form, solver):
    data, pca = FORMS[form](), PCA(3, device="cuda", svd_solver=solver)
    scores, sent, _ = traffic(lambda: pca.fit_transform(data))
    assert sent < 1.3 * size(data)
    assert_promise(pca, data)
    np.testing.assert_allclose(scores, exact_scores(pca, data), atol=1e-4 * abs(scores).max())


@pytest.mark.parametrize("way", ["file", "missing", "weights", "iterator", "incremental", "escalation"])
def test_every_way_to_several_passes_sends_it_once(traffic, tmp_path, way):
    np.save(tmp_path / "x.npy", X)
    steep = known(6000, np.logspace(0, -7, 100), 100)
    pca = PCA(3, device="cuda", missing="drop" if way == "missing" else "raise", svd_solver="krylov")
    call = {
        "file": lambda: pca.fit_transform(tmp_path / "x.npy"),
        "missing": lambda: pca.fit(np.where(X > 3.9, np.nan, X)),
        "weights": lambda: pca.fit(X, sample_weight=np.arange(6000) % 3),
        "iterator": lambda: pca.fit_transform(iter(np.array_split(X, 7))),
        "incremental": lambda: IncrementalPCA(3, device="cuda", memory="12MB").fit_transform(X),
        "escalation": lambda: PCA(device="cuda").fit(steep),
    }[way]
    assert traffic(call)[1] < 1.3 * (steep if way == "escalation" else X).nbytes


@pytest.mark.parametrize("form", ["rows", "csr"])
def test_several_devices_each_keep_their_own_blocks(monkeypatch, form):
    data, pca = FORMS[form](), PCA(3, device="cuda:all", svd_solver="krylov")
    with installed(2) as machine:
        for gpu in map(cuda.open_device, (0, 1)):
            gpu.precisions(X.dtype)
            gpu.block_bytes = 2**17
        before = [gpu.uploaded for gpu in machine.gpus]
        scores = pca.fit_transform(data)
        assert 0.4 * size(data) < machine.gpus[1].uploaded - before[1] < 1.5 * size(data)
    np.testing.assert_allclose(scores, exact_scores(pca, data), atol=1e-4 * abs(scores).max())


def test_a_batch_is_sent_once(traffic):
    batch, pca = X.reshape(30, 1200, 20), BatchedPCA(2, device="cuda")
    scores, sent, _ = traffic(lambda: pca.fit_transform(batch))
    assert sent < 1.3 * batch.nbytes
    np.testing.assert_allclose(scores, BatchedPCA(2, device="cpu").fit_transform(batch), atol=1e-5)


@pytest.mark.parametrize("memory", [2e6, 3e6, 4e6, 6e6])
def test_the_copy_counts_against_memory(memory):
    with installed() as machine:
        cuda.open_device(0).precisions(X.dtype)
        machine.gpus[0].peak = 0
        pca = PCA(3, device="cuda", svd_solver="krylov", memory=memory)
        scores = pca.fit_transform(X)
        assert machine.gpus[0].peak <= memory
        assert machine.gpus[0].used == 0
    np.testing.assert_allclose(scores, exact_scores(pca, X), atol=1e-4)


@pytest.mark.parametrize("resident", [False, True])
def test_sparse_blocks_are_sorted_once(gpu, monkeypatch, resident):
    import cupyx.scipy.sparse

    kind, data = cupyx.scipy.sparse.csr_matrix if resident else sp.csr_array, FORMS["unsorted"]()
    given, sorted_rows, sum_duplicates = kind(sp.csr_matrix(data)), [], kind.sum_duplicates

    def counted(matrix):
        sorted_rows.append(0 if matrix.has_canonical_format else matrix.shape[0])
        sum_duplicates(matrix)

    monkeypatch.setattr(kind, "sum_duplicates", counted)
    pca = PCA(3, device="cuda", svd_solver="krylov").fit(given)
    assert sum(sorted_rows) == len(X)
    assert_promise(pca, data)
    np.testing.assert_array_equal(gpu.to_host(given.indices), data.indices)


@pytest.mark.parametrize("rows", [7, 500, 6000])
@pytest.mark.parametrize("options", [{}, {"memory": "4MB"}, {"missing": "mean"}])
def test_chunks_on_a_device_stay_there(gpu, traffic, monkeypatch, rows, options):
    monkeypatch.delenv("GPUPCA_DEVICE", raising=False)
    data, pca = gpu.asarray(X[:, :40].copy()), PCA(3, **options)

    def run():
        for start in range(0, len(X), rows):
            pca.partial_fit(data[start : start + rows])
        return pca.report_

    report, sent, fetched = traffic(run)
    assert report.device == gpu.name
    assert sent + fetched < data.nbytes / 4
    assert_promise(pca, X[:, :40])


@pytest.mark.parametrize("options", [{"memory": "4MB"}, {"missing": "mean", "memory": "16MB"}])
def test_a_pickle_of_chunks_on_a_device_needs_no_device(gpu, options):
    pca = PCA(3, **options)
    for chunk in np.array_split(X[:5500], 11):
        pca.partial_fit(gpu.asarray(chunk))
    saved = pickle.dumps(pca)
    assert b"cupy" not in saved and b"standin" not in saved
    assert_promise(pickle.loads(saved).partial_fit(X[5500:]), X)


@pytest.mark.parametrize("options", [{"memory": "4MB"}, {"missing": "mean", "memory": "4MB"}])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_a_stream_may_mix_host_and_device(gpu, options, form):
    chunks = [gpu.asarray(form(part)) if at % 3 else form(part) for at, part in enumerate(np.array_split(X, 20))]
    pca = PCA(3, **options)
    assert_promise(pca.fit(iter(chunks)), X)
    np.testing.assert_allclose(pca.fit_transform(iter(chunks)), exact_scores(pca, X), atol=1e-4)
