"""Any matrix, in each of the formats."""

import gzip

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import scipy.io
import scipy.sparse as sp
import zarr


def hdf5(path, X, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=X, **storage)


def fill_sparse(root, matrix, **storage):
    root.create_group("X").attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
    create = root.create_dataset if isinstance(root, h5py.File) else root.create_array
    for part in "data", "indices", "indptr":
        create(f"X/{part}", data=getattr(matrix, part), **storage)


def h5ad(path, matrix, **storage):
    with h5py.File(path, "w") as root:
        fill_sparse(root, matrix, **storage)


def mat73(path, matrix):
    with h5py.File(path, "w", userblock_size=512) as root:
        if sp.issparse(matrix):
            root.update(
                {"X/data": matrix.data, "X/ir": matrix.indices.astype("u8"), "X/jc": matrix.indptr.astype("u8")}
            )
            root["X"].attrs["MATLAB_sparse"] = matrix.shape[0]
        else:
            root["X"] = matrix.T
        root["X"].attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def columns(X):
    return pa.table(list(X.T), names=[f"x{j}" for j in range(X.shape[1])])


def text(path, X):
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
        pyarrow.csv.write_csv(columns(X), file)


def lists(path, X):
    pq.write_table(pa.table({"v": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])}), path)


IN_BLOCKS = {
    "a.csv": text,
    "a.csv.gz": text,
    "a.npy": np.save,
    "a.npz": lambda path, X: np.savez(path, X=X, y=np.arange(len(X))),
    "packed.npz": lambda path, X: np.savez_compressed(path, X=X),
    "columns.parquet": lambda path, X: pq.write_table(columns(X), path),
    "lists.parquet": lists,
    "a.h5": hdf5,
    "packed.h5": lambda path, X: hdf5(path, X, compression=1),
    "a.zarr": lambda path, X: zarr.create_array(path, data=X, chunks=(5_000, X.shape[1]), overwrite=True),
    "csr.zarr": lambda path, X: fill_sparse(zarr.open_group(path, mode="w"), sp.csr_array(X)),
    "csr.h5ad": lambda path, X: h5ad(path, sp.csr_array(X)),
    "csc.h5ad": lambda path, X: h5ad(path, sp.csc_array(X)),
    "v73.mat": mat73,
}
WHOLE = {
    "sparse.npz": lambda path, X: sp.save_npz(path, sp.csr_array(X), compressed=False),
    "v5.mat": lambda path, X: scipy.io.savemat(path, {"X": X}),
    "dense.mtx": scipy.io.mmwrite,
    "sparse.mtx": lambda path, X: scipy.io.mmwrite(path, sp.coo_array(X)),
}
FORMATS = IN_BLOCKS | WHOLE


def save(folder, name, X, prefix=""):
    FORMATS[name](path := folder / f"{prefix}{name}", X)
    return path
