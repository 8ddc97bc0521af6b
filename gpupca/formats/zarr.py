"""Zarr arrays and groups, AnnData's among them."""

from pathlib import Path

from gpupca.errors import require
from gpupca.formats import hierarchy
from gpupca.formats.table import Request, Table

KIND = "Zarr"


def read(path: Path, request: Request) -> Table:
    return hierarchy.table(path, KIND, require("zarr", "io").open(path, mode="r"), request.key)
