"""Groups of datasets, which h5py and Zarr present alike. AnnData's layout is stored in both."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.io.errors import ReadError, Shape, check_matrix, choose, choose_key, listed
from gpupca.io.matrices import Flattened, Transposed
from gpupca.io.stored import check_filled, chunk_bytes, detached, loadable
from gpupca.io.table import ROW_NAMES, ArrayTable, Span, Table, companions, decoded, in_pieces, tidy
from gpupca.sources.base import Source
from gpupca.sources.dense import ArraySource


def table(path: Path, kind: str, root: Any, key: str | None) -> Table:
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
    node, shape = nodes[key], _shape(nodes[key])
    source = dense(f"{key} in {path}", node) if _is_dataset(node) else _sparse(path, node)
    if annotated:
        names, labels = _annotations(path, root, key, source.shape)
    else:
        parent = root[key.rpartition("/")[0]] if "/" in key else root
        vectors = {name: detached(child) for name, child in _children(parent) if _is_dataset(child)}
        names, labels = companions(path, vectors, shape)
    stored = f"{'sparse ' * (source.nonzeros is not None)}{source.dtype.name}"
    found = ArrayTable(path, f"{key} in {'AnnData' if annotated else kind}, {stored}", source, shape, names, labels)
    found.chunk_bytes = chunk_bytes(node)
    if packing := [
        name for name in ("scale_factor", "add_offset", "_FillValue", "missing_value") if name in node.attrs
    ]:
        found.notes = [*found.notes, f"values are read as stored, without applying {listed(packing)}"]
    return found


def dense(where: object, dataset: Any) -> Source:
    check_matrix(where, dataset.shape, dataset.dtype)
    check_filled(where, dataset)
    return (ArraySource if len(dataset.shape) == 2 else Flattened)(detached(dataset))


def _is_dataset(node: Any) -> bool:
    return hasattr(node, "shape")


def _children(group: Any) -> list[tuple[str, Any]]:
    return sorted(group.members() if hasattr(group, "members") else group.items(), key=lambda item: item[0])


def _encoding(node: Any) -> str:
    return tidy(node.attrs.get("encoding-type", ""))


def _shape(node: Any) -> Shape:
    return tuple(map(int, node.shape if _is_dataset(node) else node.attrs["shape"]))


def _matrices(group: Any, prefix: str = "", above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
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


def _sparse(path: Path, group: Any) -> Source:
    from gpupca.io.compressed import compressed

    n, d = _shape(group)
    arrays = group["data"], group["indices"], group["indptr"]
    if _encoding(group) == "csr_matrix":
        return compressed(path, *arrays, (n, d))
    return Transposed(compressed(path, *arrays, (d, n)))


def _annotations(path: Path, root: Any, key: str, shape: tuple[int, int]) -> tuple[Any, dict[str, Span]]:
    """The names in `var`, and as labels the index and the text columns of `obs`, where `key` lines up with them."""
    family, obs = key.partition("/")[0], root["obs"]
    if family not in ("X", "layers", "raw", "obsm", "obsp") or "_index" not in obs.attrs:
        return None, {}
    labels = {ROW_NAMES: _column(path, obs[tidy(obs.attrs["_index"])])}
    for name in map(tidy, obs.attrs.get("column-order", ())):
        if name in obs and _encoding(obs[name]) in ("categorical", "string-array", "nullable-string-array"):
            labels[name] = _column(path, obs[name])
    if family in ("obsm", "obsp"):
        return None, labels
    var = root["raw/var" if family == "raw" else "var"]
    index = var[tidy(var.attrs["_index"])]
    if (count := _length(index)) != shape[1]:
        raise ValueError(f"{key} has {shape[1]:,} columns, but var names {count:,}")
    names = _column(path, index)(slice(None))
    return names, labels


def _length(column: Any) -> int:
    return (column if _is_dataset(column) else column["codes" if "codes" in column else "values"]).shape[0]


def _column(path: Path, node: Any) -> Span:
    if _is_dataset(node):
        return in_pieces(f"{node.name} in {path}", detached(node))
    if _encoding(node) == "categorical":
        names = loadable(path, node["categories"]) if _is_dataset(node["categories"]) else node["categories"]
        categories = np.append(decoded(_column(path, names)(slice(None))).astype(object), "")  # code -1
        codes = detached(node["codes"])
        return lambda span: categories[codes[span]]
    mask, values = detached(node["mask"]), detached(node["values"])
    return lambda span: np.where(mask[span], "", decoded(values[span]))
