"""Files stay within `memory`; and a small one that would unpack to gigabytes is refused."""

import gzip

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose

from gpupca import PCA
from gpupca.io import errors, matrices, mtx, scan
from gpupca.io.csv import lines, reader
from tests.formats.reading import labels, read
from tests.formats.saving import FORMATS, IN_BLOCKS, h5ad, hdf5, save
from tests.truth import peak_of

MEMORY = 8_000_000
COUNTS = np.random.default_rng(0).integers(1, 10 + np.arange(20), (8_000, 20)).astype(float)
SCATTER = np.linalg.eigvalsh(np.cov(COUNTS.T, ddof=0))[:-4:-1]


def check_fit(data, copies):
    pca, peak = peak_of(lambda: PCA(3, memory=MEMORY, device="cpu").fit(data))
    assert peak < MEMORY
    assert_allclose(pca.explained_variance_, SCATTER / (1 - 1 / (copies * len(COUNTS))))
    return pca


def peak_of_refusal(path, message):
    def refused():
        with pytest.raises(ValueError, match=message):
            read(path)

    return peak_of(refused)[1]


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_one_large_file(tmp_path, name):
    path = save(tmp_path, name, np.tile(COUNTS, (15, 1)))
    scan(path)  # Its reader is imported now, and not counted.
    pca = check_fit(path, 15)
    assert peak_of(lambda: pca.transform(path, out=tmp_path / "scores.npy"))[1] < MEMORY


@pytest.mark.parametrize("name", FORMATS)
def test_many_shards(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reader, "HEAD_LINES", 50)  # Tracing makes Python's own parsing slow.
    for shard in range(12):
        path = save(tmp_path, name, COUNTS, shard)
    scan(path)
    check_fit(tmp_path, 12)


@pytest.mark.parametrize(("form", "choice"), [(sp.csr_array, {}), (sp.csr_array, {"drop": 5}), (sp.csc_array, {})])
def test_sparse_rows_of_very_uneven_length(tmp_path, form, choice):
    random = np.random.default_rng(0)
    full = random.random((8_000, 200)) / np.arange(1, 201)
    X = sp.vstack([sp.csr_array(full), sp.random_array((92_000, 200), density=1e-3, random_state=random)], "csr")
    h5ad(tmp_path / "a.h5ad", form(X))
    X = X[:, np.arange(200) != choice.get("drop")]
    means = X.mean(axis=0)
    pca = PCA(2, memory=2 * MEMORY, device="cpu")
    assert peak_of(lambda: pca.fit(scan(tmp_path / "a.h5ad", **choice)))[1] < 2 * MEMORY
    scatter = (X.T @ X).toarray() - 100_000 * np.outer(means, means)
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(scatter)[:-3:-1] / 99_999)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.h5", lambda path, X: hdf5(path, X, chunks=X.shape, compression=1)),
        ("a.h5ad", lambda path, X: h5ad(path, sp.csr_array(X), chunks=(X.size,), maxshape=(None,), compression=1)),
        ("a.zarr", lambda path, X: zarr.create_array(path, data=X, chunks=X.shape)),
        ("v5.mat", FORMATS["v5.mat"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_chunk_that_is_larger_than_the_budget_is_announced(tmp_path, name, write):
    write(tmp_path / name, COUNTS)
    pca = PCA(3, memory="2MB", device="cpu").fit(tmp_path / name)
    for job in pca.set_params(memory="1MB").transform, pca.fit:
        with pytest.raises(UserWarning, match=rf"{name} can be read only 1\.3 MB at a time"):
            job(tmp_path / name)


def test_a_small_sparse_file_is_loaded_if_there_is_room(tmp_path):
    found = scan(save(tmp_path, "csr.h5ad", COUNTS))
    for memory, on_disk in (MEMORY, True), (None, False):
        pca = PCA(3, memory=memory, device="cpu").fit(found)
        assert found.matrix().on_disk == on_disk
        assert_allclose(pca.explained_variance_, SCATTER / (1 - 1 / len(COUNTS)))


@pytest.mark.parametrize("above", [0, 3_000])
@pytest.mark.parametrize(
    ("start", "endless", "message"),
    [(b"", b"0", "a line of over 1,048,576"), (b"#", b"0", "a line of over"), (b'"', b"word\n", "quote")],
)
def test_text_that_never_ends(tmp_path, monkeypatch, above, start, endless, message):
    monkeypatch.setattr(errors, "LONGEST_LINE", 2**20)
    monkeypatch.setattr(lines, "LONGEST_CELL", 2**16)
    monkeypatch.setattr(reader, "HEAD_CHARS", 2**15)
    monkeypatch.setattr(matrices, "CHUNK_CELLS", 2**15)
    table = gzip.compress(b"a,b\n1,2\n3,5\n" + b"4,1\n" * above + start)
    (tmp_path / "t.csv.gz").write_bytes(table + gzip.compress(endless * 2**20) * 100)
    assert peak_of_refusal(tmp_path / "t.csv.gz", message) < 20e6


@pytest.mark.parametrize("start", [b"%", b"3 3 1\n1 1 "])
def test_matrix_market_that_never_ends(tmp_path, monkeypatch, start):
    monkeypatch.setattr(mtx, "LONGEST_LINE", 2**20)
    header = gzip.compress(b"%%MatrixMarket matrix coordinate real general\n" + start)
    (tmp_path / "a.mtx.gz").write_bytes(header + gzip.compress(b"0" * 2**20) * 100)
    with pytest.raises(ValueError, match="a line of over"):
        scan(tmp_path / "a.mtx.gz")


@pytest.mark.parametrize("name", ["y", "feature_names"])
def test_a_huge_label(tmp_path, name):
    np.savez_compressed(tmp_path / "a.npz", X=np.eye(3), **{name: np.zeros(3, "U2000000")})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["X"] = np.eye(3)
        file.create_dataset(name, (3,), "S500000000", chunks=(1,))
    for path in tmp_path.iterdir():
        assert peak_of_refusal(path, "the limit is 1,048,576") < 1e6


def test_labels_that_are_padded_to_a_long_one(tmp_path):
    names = ["x" * 10_000, *map(str, range(999))]
    np.savez_compressed(tmp_path / "a.npz", X=COUNTS[:1_000], y=names)
    found, peak = peak_of(lambda: labels(scan(tmp_path / "a.npz")))
    assert found == {"y": names}
    assert peak < 10e6  # of 40 MB


def virtual(file):
    file["part"] = np.ones(3)
    layout = h5py.VirtualLayout((10**12, 3), float)
    layout[0] = h5py.VirtualSource(file["part"])
    file.create_virtual_dataset("X", layout)


def sparse(root, rows, values):
    create = root.create_dataset if isinstance(root, h5py.File) else root.create_array
    root.create_group("X").attrs.update({"encoding-type": "csr_matrix", "shape": (rows, 3)})
    for name, length in ("data", values), ("indices", values), ("indptr", rows + 1):
        create(f"X/{name}", shape=(length,), dtype="i8", chunks=(3,))


@pytest.mark.parametrize(
    "declare",
    [
        lambda file: file.create_dataset("X", (10**12, 3), float, chunks=(9, 3)).__setitem__(0, 1),
        lambda file: file.create_dataset("X", (10**10, 3), float).__setitem__(0, 1),
        virtual,
        lambda file: sparse(file, 10**12, 3),
        lambda file: sparse(file, 10**8, 3),
        lambda file: sparse(file, 3, 10**12),
    ],
)
def test_hdf5_that_declares_what_it_does_not_hold(tmp_path, declare):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        declare(file)
    with pytest.raises(ValueError, match=r"claims to be .* but stores only"):
        scan(tmp_path / "a.h5")


def test_sparse_zarr_that_does_so(tmp_path):
    sparse(zarr.open_group(tmp_path / "a.zarr", mode="w"), 10**12, 3)
    with pytest.raises(ValueError, match="claims to be 1,000,000,000,000 x 3"):
        scan(tmp_path / "a.zarr")
