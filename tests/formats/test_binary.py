import gzip
import io
import tempfile
import zipfile

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

from gpupca.io import matrices, parquet, scan, scanning
from gpupca.sources import csr
from gpupca.sources.base import Source
from gpupca.sources.csr import dense
from tests.formats.reading import labels, read, values
from tests.formats.saving import mat73

X = np.random.default_rng(0).poisson(1, (30, 12)) * 1.5
GENES, CELLS = [f"g{j}" for j in range(12)], [f"c{i}" for i in range(30)]


@pytest.fixture(params=["small", "as if large"])
def folder(request, tmp_path, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(scanning, "HELD_BYTES", 0)
        monkeypatch.setattr(csr, "RUN", 20)
        for module in (parquet, scanning, matrices):
            monkeypatch.setattr(module, "CHUNK_CELLS", 50)
        monkeypatch.setattr(parquet, "OPEN_BYTES", 1000)
    return tmp_path


def hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def fill_anndata(root, matrix):
    def put(name, array):
        if isinstance(root, h5py.File):
            root[name] = array
        else:
            root.create_array(name, data=np.asarray(array))

    if scipy.sparse.issparse(matrix):
        root.create_group("X").attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": X.shape})
        for part in ("data", "indices", "indptr"):
            put(f"X/{part}", getattr(matrix, part))
    else:
        put("X", matrix)
    for name, index, columns in [("obs", CELLS, ["kind"]), ("var", GENES, [])]:
        root.create_group(name).attrs.update(
            {"encoding-type": "dataframe", "_index": "_index", "column-order": columns}
        )
        put(f"{name}/_index", index)
    root.create_group("obs/kind").attrs["encoding-type"] = "categorical"
    put("obs/kind/categories", ["B", "T"])
    put("obs/kind/codes", np.arange(30) % 3 - 1)
    put("obsm/X_umap", X[:, :2])


def h5ad(path, matrix):
    with h5py.File(path, "w") as root:
        fill_anndata(root, matrix)


STACK = X.reshape(30, 3, 4)
WRITERS = {
    "a.npy": lambda p: np.save(p, X),
    "stack.npy": lambda p: np.save(p, STACK),
    "a.npz": lambda p: np.savez(p, y=X[:, 0], X=X),
    "packed.npz": lambda p: np.savez_compressed(p, X=STACK),
    "fortran.npz": lambda p: np.savez(p, X=np.asfortranarray(X)),
    "packed_fortran.npz": lambda p: np.savez_compressed(p, X=np.asfortranarray(X)),
    "sparse.npz": lambda p: scipy.sparse.save_npz(p, scipy.sparse.coo_array(X)),
    "a.H5": lambda p: hdf5(p, **{"deep/X": X, "deep/y": X[:, 0]}),
    "stack.h5": lambda p: hdf5(p, X=STACK),
    "a.zarr": lambda p: zarr.create_array(p, data=X, chunks=(7, 5)),
    "stack.zarr": lambda p: zarr.open_group(p, mode="w", zarr_format=2).create_array("X", data=STACK),
    "dense.h5ad": lambda p: h5ad(p, X),
    "csr.h5ad": lambda p: h5ad(p, scipy.sparse.csr_array(X)),
    "csc.h5ad": lambda p: h5ad(p, scipy.sparse.csc_array(X)),
    "v4.mat": lambda p: scipy.io.savemat(p, {"X": X}, format="4"),
    "v5.mat": lambda p: scipy.io.savemat(p, {"X": STACK, "title": "hello", "n": 3}, do_compression=True),
    "sparse.mat": lambda p: scipy.io.savemat(p, {"X": scipy.sparse.csc_array(X)}),
    "v73.mat": lambda p: mat73(p, X),
    "v73_stack.mat": lambda p: mat73(p, STACK),
    "v73_sparse.mat": lambda p: mat73(p, scipy.sparse.csc_array(X)),
    "dense.mtx": lambda p: scipy.io.mmwrite(p, X),
    "sparse.mtx": lambda p: scipy.io.mmwrite(p, scipy.sparse.coo_array(X)),
    "columns.parquet": lambda p: pq.write_table(pa.table(list(X.T), names=GENES), p, row_group_size=7),
    "lists.parquet": lambda p: pq.write_table(pa.table({"v": X.tolist(), "n": range(30)}), p, row_group_size=7),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_matrix(folder, name):
    WRITERS[name](path := folder / name)
    found = scan(path)
    assert found.shape == X.shape
    assert_array_equal(values(found), X)
    assert_array_equal(read(path, columns=[7, 2, -1]), X[:, [7, 2, -1]])
    assert_array_equal(read(path, transpose=True, drop="1"), X[:, 1:].T)
    assert_array_equal(read([path, path]), np.vstack([X, X]))
    if isinstance(matrix := found.matrix(), Source):
        assert_array_equal(dense(matrix.read(slice(3, 20), slice(5, 11))), X[3:20, 5:11])
    if "stack" in name:
        assert found.image_shape == (3, 4)
        assert "30 x 3 x 4, flattened" in found.summary()


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith(".zarr")])
def test_a_file_cut_short_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ValueError, match=name):
        read(path)


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("store", ["a.h5ad", "a.zarr"])
def test_anndata_brings_genes_and_cells(tmp_path, store):
    matrix, path = scipy.sparse.csr_array(X), tmp_path / store
    h5ad(path, matrix) if store == "a.h5ad" else fill_anndata(zarr.open_group(path, mode="w"), matrix)
    found = scan(path)
    assert found.feature_names == GENES
    assert labels(found) == {"row": CELLS, "kind": ["", "B", "T"] * 10}
    assert_array_equal(values(found, ["g5", "g1"]), X[:, [5, 1]])
    assert_array_equal(read(path, key="obsm/X_umap"), X[:, :2])


def test_cell_ranger_has_cells_as_rows(tmp_path):
    scipy.io.mmwrite(text := io.BytesIO(), scipy.sparse.coo_array(X.T))
    (tmp_path / "matrix.mtx.gz").write_bytes(gzip.compress(text.getvalue()))
    (tmp_path / "genes.tsv").write_text("".join(f"{gene}\tsymbol\n" for gene in GENES))
    (tmp_path / "barcodes.tsv").write_text("\n".join(CELLS))
    csc = scipy.sparse.csc_array(X.T)
    parts = {"data": csc.data, "indices": csc.indices, "indptr": csc.indptr, "shape": csc.shape}
    hdf5(tmp_path / "a.h5", **{f"matrix/{k}": v for k, v in {**parts, "barcodes": CELLS, "features/id": GENES}.items()})
    for found in (scan(tmp_path), scan(tmp_path / "a.h5")):
        assert (found.feature_names, labels(found)) == (GENES, {"barcode": CELLS})
        assert_array_equal(values(found), X)


def test_a_scan_keeps_no_hdf5_file_open(folder):
    h5ad(folder / "a.h5ad", scipy.sparse.csr_array(X))
    found = scan(folder / "a.h5ad")
    assert_array_equal(values(found), X)
    h5py.File(folder / "a.h5ad", "r+").close()  # HDF5 refuses this while the file is open for reading.


def test_several_matrices_are_listed(tmp_path):
    np.savez(tmp_path / "a.npz", train=X, test=X[:5])
    hdf5(tmp_path / "a.h5", train=X, test=X[:5])
    scipy.io.savemat(tmp_path / "a.mat", {"train": X, "test": X[:5]})
    pq.write_table(pa.table({"train": X[5:10].tolist(), "test": X[:5].tolist()}), tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        for key in (None, "tset"):
            with pytest.raises(ValueError, match=r"key= among: (train.*test|test.*train)"):
                scan(path, key=key)
        assert_array_equal(read(path, key="test"), X[:5])


def test_absurd_headers_are_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**6)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("X.npy", header.getvalue())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", (10**9, 10**6), "f8", chunks=(10, 10))
    zarr.create_array(tmp_path / "a.zarr", shape=(10**9, 10**6), dtype="f8", chunks=(10, 10))
    start = "%%MatrixMarket matrix coordinate real general\n"
    (tmp_path / "entries.mtx").write_text(f"{start}9 9 {10**12}\n1 1 1\n")
    (tmp_path / "rows.mtx").write_text(f"{start}{10**12} 9 1\n1 1 1\n")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="claims"):
            scan(path)


def test_sparse_indices_out_of_range_are_refused(folder):
    matrix = scipy.sparse.csr_array(X)
    matrix.indices[5] = 10**6
    h5ad(folder / "a.h5ad", matrix)
    scipy.sparse.save_npz(folder / "a.npz", matrix)
    for path in folder.iterdir():
        with pytest.raises(ValueError, match=path.name):
            read(path)


def test_complex_numbers_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", X=X * 1j)
    hdf5(tmp_path / "a.h5", X=X * 1j)
    scipy.io.savemat(tmp_path / "a.mat", {"X": X * 1j})
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.coo_array(X * 1j))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="complex"):
            read(path)


def test_parquet_missing_values_and_labels(tmp_path):
    table = {"id": [7, 8, 9], "a": [1, None, 2**40 + 1], "ok": [True, False, True], "v": [[1, 2], None, [3, None]]}
    pq.write_table(pa.table(table), path := tmp_path / "a.parquet")
    assert_array_equal(read(path), [[1, 2], [np.nan, np.nan], [3, np.nan]])
    assert labels(scan(path, drop="ok")) == {"id": [7, 8, 9], "a": ["1", "", str(2**40 + 1)]}
    assert_array_equal(read(path, columns=["a", "ok"]), [[1, 1], [np.nan, 0], [2**40 + 1, 1]])


def test_a_large_transpose_has_no_named_file_to_leave_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "CHUNK_CELLS", 50)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    np.savetxt(tmp_path / "a.txt", X)
    found = scan(tmp_path / "a.txt", transpose=True)
    assert_array_equal(values(found), X.T)
    assert found.matrix().on_disk
    assert len(list(tmp_path.iterdir())) == 1


def test_parquet_needs_no_temporary_file_when_memory_can_be_spared(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "OPEN_BYTES", 1)
    monkeypatch.setattr(scanning, "CHUNK_CELLS", 1)
    monkeypatch.setattr(parquet, "spill", lambda *_: pytest.fail("spilled"))
    pq.write_table(pa.table(list(X.T), names=[f"x{j}" for j in range(X.shape[1])]), tmp_path / "t.parquet")
    chunks = scan([tmp_path / "t.parquet"] * 2).matrix().for_pass(2**30)
    assert_array_equal(np.concatenate(list(chunks)), np.vstack([X, X]))


def test_parquet_categories_partitions_and_repeated_names(tmp_path):
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 5.0], "kind": pd.Categorical([1, 2]), "year": 2020})
    frame.to_parquet(tmp_path / "parts", partition_cols=["year"])
    found = scan(tmp_path / "parts")
    assert (found.feature_names, found.label_names) == (["a", "b"], ["kind"])
    assert "the folders' names hold them: year" in found.summary()
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), tmp_path / "twice.parquet")
    with pytest.raises(ValueError, match="several columns named 'a'"):
        scan(tmp_path / "twice.parquet")


def test_the_summary_says_that_packed_values_are_not_unpacked(tmp_path):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file.create_dataset("X", data=X).attrs["_FillValue"] = -999
    assert "without applying _FillValue" in scan(tmp_path / "t.h5").summary()
