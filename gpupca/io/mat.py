"""MATLAB's .mat. SciPy reads a variable of v4 to v7 whole; v7.3 is HDF5, with each array transposed."""

import math
from pathlib import Path

import numpy as np
import scipy.io

from gpupca.errors import require
from gpupca.io import hdf5
from gpupca.io.errors import ReadError, Shape, check_claim, check_matrix, choose
from gpupca.io.matrices import Transposed
from gpupca.io.stored import CompressedRows, Node, chunk_bytes, loaded_sparse
from gpupca.io.table import ArrayTable, ReadOptions, Table, clean_name
from gpupca.sources.base import Source
from gpupca.sources.dense import ArraySource

KIND = "a MATLAB file"
NUMERIC = {"double", "single", "logical", "sparse", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}


def read(path: Path, options: ReadOptions) -> Table:
    with path.open("rb") as file:
        if file.read(20).startswith((b"Octave-1", b"# Created by Octave")):
            raise ReadError(f"{path} is in Octave's own format. Save it again in Octave with: save -v7")
        is_hdf5 = scipy.io.matlab.matfile_version(file)[0] == 2
    chunk = 0
    if is_hdf5:
        with require("h5py", "io").File(path, "r") as root:
            key, shape, source = _from_hdf5(path, root, options.key)
            chunk = chunk_bytes(root[key])
    else:
        key, shape, source = _from_scipy(path, options.key)
    found = ArrayTable(path, f"{key} in a MATLAB file, {source.dtype.name}", source, shape)
    found.chunk_bytes = max(found.chunk_bytes, chunk)
    return found


def _from_scipy(path: Path, key: str | None) -> tuple[str, Shape, Source]:
    variables = {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(path) if kind in NUMERIC}
    key = choose(path, {name: shape for name, (shape, _) in variables.items()}, key)
    shape, kind = variables[key]
    if kind not in ("sparse", "logical"):
        check_claim(f"{key} in {path}", shape, math.prod(shape), lambda: path.stat().st_size)
    array = scipy.io.loadmat(path, variable_names=[key])[key]
    if not isinstance(array, np.ndarray):
        return key, shape, loaded_sparse(path, array)
    check_matrix(f"{key} in {path}", shape, array.dtype)
    # MATLAB stores whole-numbered doubles as small integers, which would loosen the default tolerance.
    array = array.astype(np.float64, copy=False) if kind == "double" else array
    return key, shape, ArraySource(array.reshape(shape[0], -1))


def _from_hdf5(path: Path, root: Node, key: str | None) -> tuple[str, Shape, Source]:
    shapes = {
        name: _shape(node)
        for name, node in root.items()
        if clean_name(node.attrs.get("MATLAB_class", "")) in NUMERIC and "MATLAB_empty" not in node.attrs
    }
    key = choose(path, shapes, key)
    node = root[key]
    shape = shapes[key]
    if "MATLAB_sparse" in node.attrs:
        by_columns = CompressedRows(path, node["data"], node["ir"], node["jc"], (shape[1], shape[0]))
        return key, shape, Transposed(by_columns)
    stored = hdf5.dense(f"{key} in {path}", node)
    return key, shape, Transposed(stored) if len(shape) == 2 else ArraySource(node[()].T.reshape(shape[0], -1))


def _shape(node: Node) -> Shape:
    if "MATLAB_sparse" in node.attrs:
        return int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
    return node.shape[::-1]
