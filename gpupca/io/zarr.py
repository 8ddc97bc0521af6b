"""Zarr arrays and groups, AnnData's among them."""

import os
from pathlib import Path
from typing import Any

from gpupca.errors import require
from gpupca.io import hdf5
from gpupca.io.matrices import changed, identity
from gpupca.io.table import ReadOptions, Table

zarr = require("zarr", "io")

KIND = "Zarr"


class CheckedStore(zarr.storage.WrapperStore):  # type: ignore[name-defined]
    """Each chunk is a file that can be written on its own, so each is checked as it is read."""

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        self._root: Path = store.root
        files = (Path(folder, name) for folder, _, names in os.walk(self._root, followlinks=True) for name in names)
        self._identities = {file.relative_to(self._root).as_posix(): identity(file) for file in files}

    async def get(self, key: str, *args: Any, **keywords: Any) -> Any:
        value = await super().get(key, *args, **keywords)
        if (value is not None or key in self._identities) and identity(self._root / key) != self._identities.get(key):
            raise changed(self._root)
        return value

    async def getsize(self, key: str) -> int:
        return await self._store.getsize(key)  # The inherited way reads the chunk.


def read(path: Path, options: ReadOptions) -> Table:
    store = CheckedStore(zarr.storage.LocalStore(path, read_only=True))
    return hdf5.table(path, KIND, zarr.open(store, mode="r"), options.key)
