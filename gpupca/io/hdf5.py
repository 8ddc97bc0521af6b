"""HDF5, and its layouts of groups and datasets, which Zarr shares: plain arrays, AnnData and Cell Ranger."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpupca.errors import require
from gpupca.io.errors import ReadError, Shape, check_matrix, choose, choose_key, listed
from gpupca.io.matrices import Flattened, Transposed
from gpupca.io.stored import CompressedRows, Node, check_filled, chunk_bytes, detached, loadable
from gpupca.io.table import (
    CELL_RANGER,
    ROW_NAMES,
    ArrayTable,
    Beside,
    LabelReader,
    Names,
    ReadOptions,
    Table,
    clean_name,
    decoded,
    label_reader,
    names_and_labels,
)
from gpupca.sources.base import Source
from gpupca.sources.dense import ArraySource

KIND = "HDF5"
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value")  # attributes that are not applied


def read(path: Path, options: ReadOptions) -> Table:
    with require("h5py", "io").File(path, "r") as root:
        if options.key is None and "matrix/barcodes" in root:
            return _cell_ranger(path, root["matrix"])
        return table(path, KIND, root, options.key)


def table(path: Path, kind: str, root: Node, key: str | None) -> Table:
    if _is_dataset(root):
        found = ArrayTable(path, f"{kind} {root.dtype.name}", dense(path, root), root.shape)
        found.chunk_bytes = chunk_bytes(root)
        return found
    key = key and key.strip("/")
    nodes = dict(_matrices(root))
    annotated = "obs" in root and "var" in root
    if annotated and key is None and "X" not in nodes:
        others = choose_key(listed(list(nodes), 30)) if nodes else ""
        raise ReadError(f"{path} is AnnData with no matrix X.", others)
    key = choose(path, {name: _shape(node) for name, node in nodes.items()}, key or ("X" if annotated else None))
    node = nodes[key]
    shape = _shape(node)
    source = dense(f"{key} in {path}", node) if _is_dataset(node) else _sparse(path, node)
    if annotated:
        names, labels = _annotations(path, root, key, source.shape)
    else:
        parent = root[key.rpartition("/")[0]] if "/" in key else root
        vectors = {name: detached(child) for name, child in _children(parent) if _is_dataset(child)}
        names, labels = names_and_labels(path, vectors, shape)
    stored = f"{'sparse ' * (source.nonzeros is not None)}{source.dtype.name}"
    found = ArrayTable(path, f"{key} in {'AnnData' if annotated else kind}, {stored}", source, shape, names, labels)
    found.chunk_bytes = chunk_bytes(node)
    if packing := [name for name in _PACKING if name in node.attrs]:
        found.notes = [*found.notes, f"values are read as stored, without applying {listed(packing)}"]
    return found


def _cell_ranger(path: Path, group: Node) -> Table:
    genes, cells = map(int, group["shape"][:])
    source = CompressedRows(path, group["data"], group["indices"], group["indptr"], (cells, genes))
    names = label_reader(path, loadable(path, group["features/id"]))(slice(None))
    barcodes = label_reader(path, detached(group["barcodes"]))
    found = ArrayTable(path, CELL_RANGER, source, source.shape, names, {"barcode": barcodes})
    found.chunk_bytes = chunk_bytes(group)
    return found


def dense(where: object, dataset: Node) -> Source:
    check_matrix(where, dataset.shape, dataset.dtype)
    check_filled(where, dataset)
    return (ArraySource if len(dataset.shape) == 2 else Flattened)(detached(dataset))


def _is_dataset(node: Node) -> bool:
    return hasattr(node, "shape")


def _children(group: Node) -> list[tuple[str, Node]]:
    return sorted(group.members() if hasattr(group, "members") else group.items(), key=lambda item: item[0])


def _encoding(node: Node) -> str:
    return clean_name(node.attrs.get("encoding-type", ""))


def _shape(node: Node) -> Shape:
    return tuple(map(int, node.shape if _is_dataset(node) else node.attrs["shape"]))


def _matrices(group: Node, prefix: str = "", above: tuple[Node, ...] = ()) -> Iterator[tuple[str, Node]]:
    """Every numeric dataset and sparse matrix under a group, by its path."""
    for name, node in _children(group):
        if _is_dataset(node):
            if node.shape and node.dtype.kind in "biufc":
                yield prefix + name, node
        elif hasattr(node, "keys") and node not in above:  # A link may be broken, or lead back up.
            if _encoding(node) in ("csr_matrix", "csc_matrix"):
                yield prefix + name, node
            elif _encoding(node) != "dataframe":
                yield from _matrices(node, f"{prefix}{name}/", (*above, group))


def _sparse(path: Path, group: Node) -> Source:
    n, d = _shape(group)
    arrays = group["data"], group["indices"], group["indptr"]
    if _encoding(group) == "csr_matrix":
        return CompressedRows(path, *arrays, (n, d))
    return Transposed(CompressedRows(path, *arrays, (d, n)))


def _annotations(path: Path, root: Node, key: str, shape: tuple[int, int]) -> tuple[Names, Beside]:
    """The names in `var`, and as labels the index and the text columns of `obs`, where `key` lines up with them."""
    family = key.partition("/")[0]
    obs = root["obs"]
    if family not in ("X", "layers", "raw", "obsm", "obsp") or "_index" not in obs.attrs:
        return None, {}
    labels = {ROW_NAMES: _column(path, obs[clean_name(obs.attrs["_index"])])}
    for name in map(clean_name, obs.attrs.get("column-order", ())):
        if name in obs and _encoding(obs[name]) in ("categorical", "string-array", "nullable-string-array"):
            labels[name] = _column(path, obs[name])
    if family in ("obsm", "obsp"):
        return None, labels
    var = root["raw/var" if family == "raw" else "var"]
    index = var[clean_name(var.attrs["_index"])]
    if (count := _length(index)) != shape[1]:
        raise ValueError(f"{key} has {shape[1]:,} columns, but var names {count:,}")
    return _column(path, index)(slice(None)), labels


def _length(column: Node) -> int:
    return (column if _is_dataset(column) else column["codes" if "codes" in column else "values"]).shape[0]


def _column(path: Path, node: Node) -> LabelReader:
    if _is_dataset(node):
        return label_reader(f"{node.name} in {path}", detached(node))
    if _encoding(node) == "categorical":
        names = loadable(path, node["categories"]) if _is_dataset(node["categories"]) else node["categories"]
        categories = np.append(decoded(_column(path, names)(slice(None))).astype(object), "")  # code -1
        codes = detached(node["codes"])
        return lambda span: categories[codes[span]]
    mask = detached(node["mask"])
    values = detached(node["values"])
    return lambda span: np.where(mask[span], "", decoded(values[span]))
