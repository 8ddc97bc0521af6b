"""Every way to hand over one matrix, so that a test's body can be crossed with them all."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from gpupca import PCA, BatchedPCA

need = pytest.importorskip


def frame(X):
    return pd.DataFrame(X, columns=[f"c{at}" for at in range(X.shape[1])])


def columns(X):
    return {f"c{at}": np.ascontiguousarray(column) for at, column in enumerate(X.T)}


def masked(X):
    """With a fill value under each gap, which must never be read."""
    gaps = X != X
    return np.ma.array(np.where(gaps, X.dtype.type(99), X), mask=gaps)


def parts(X):
    return np.array_split(X, 7)


def lazy(X):
    return need("dask.array").from_array(X, {X.ndim - 2: -(-X.shape[-2] // 4), X.ndim - 1: -1})


class Dataset:
    """All that it can do is be sliced."""

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, index):
        return self._array[index].copy()


def netcdf(X, folder, opened):
    file = opened(need("netCDF4").Dataset(folder / "x.nc", "w"))
    axes = [file.createDimension(f"axis{at}", size) for at, size in enumerate(X.shape)]
    variable = file.createVariable("X", X.dtype, axes)
    variable[:] = masked(X)
    return variable


def pytables(X, folder, opened):
    return opened(need("tables").open_file(folder / "x.h5", "w")).create_carray("/", "X", obj=X)


def memmap(X, folder, _):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", "r+")


def lazy_xarray(X, folder, opened):
    need("netCDF4")
    need("xarray").DataArray(X).to_netcdf(folder / "x.nc")
    return opened(need("xarray").open_dataarray(folder / "x.nc"))


IN_MEMORY = {
    "array": np.asarray,
    "lists": np.ndarray.tolist,
    "objects": lambda X: X.astype(object),
    "masked": masked,
    "masked rows": lambda X: list(masked(X)),
    "masked dataset": lambda X: Dataset(masked(X)),
    "shards": parts,
    "csr": sp.csr_array,
    "csc": sp.csc_matrix,
    "pandas": frame,
    "nullable pandas": lambda X: frame(X).astype(X.dtype.name.title()),
    "polars": lambda X: need("polars").DataFrame(columns(X), nan_to_null=True),
    "arrow": lambda X: need("pyarrow").table(columns(X)),
    "record batch": lambda X: need("pyarrow").record_batch(columns(X)),
    "xarray": lambda X: need("xarray").DataArray(X),
    "torch": lambda X: need("torch").from_numpy(X),
    "stream": lambda X: iter(parts(X)),
    "masked stream": lambda X: iter(parts(masked(X))),
    "record batches": lambda X: need("pyarrow").table(columns(X)).to_reader(len(X) // 7),
    "dask": lazy,
    "persisted dask": lambda X: lazy(X).persist(),
    "dask on a cluster": lambda X: lazy(X).persist(),
    "masked dask": lambda X: lazy(masked(X)),
    "nullable dask": lambda X: lazy(IN_MEMORY["nullable pandas"](X).to_numpy(object)),
    "dask xarray": lambda X: need("xarray").DataArray(lazy(X)),
    "dask frame": lambda X: need("dask.dataframe").from_pandas(frame(X), 4),
}
STORED = {
    "memmap": memmap,
    "h5py": lambda X, folder, opened: opened(need("h5py").File(folder / "x.h5", "w")).create_dataset("X", data=X),
    "zarr": lambda X, folder, _: need("zarr").create_array(folder / "x.zarr", data=X, chunks=(2000, X.shape[1])),
    "pytables": pytables,
    "netcdf": netcdf,
    "lazy xarray": lazy_xarray,
}
BATCHES = ["array", "masked", "masked dataset", "xarray", "torch", "netcdf", "dask", "masked dask"]
MEMBERS = ["array", "masked", "masked rows", "nullable pandas", "polars", "record batch", "dask frame"]
CONTAINERS = [*IN_MEMORY, *STORED, *(f"batch of {name}" for name in BATCHES), *(f"list of {name}" for name in MEMBERS)]


def but(*words):
    return [name for name in CONTAINERS if not any(word in name for word in words)]


class Container:
    """Fits and transforms a matrix in that form. A batch has it as its one member."""

    def __init__(self, name, new_folder, opened):
        self.name, self._new_folder, self._opened = name, new_folder, opened
        self.batched = " of " in name

    def __call__(self, X):
        form, _, name = self.name.rpartition(" of ")
        X = X[None] if form == "batch" else X
        data = STORED[name](X, self._new_folder(), self._opened) if name in STORED else IN_MEMORY[name](X)
        return [data] if form == "list" else data

    def estimator(self, *args, **parameters):
        return (BatchedPCA if self.batched else PCA)(*args, **parameters)

    def fit(self, X, *args, **parameters):
        return self.estimator(*args, **parameters).fit(self(X))

    def own(self, result):
        return np.asarray(result[0] if self.batched else result)
