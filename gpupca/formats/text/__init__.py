"""Delimited text, as people save it."""

from pathlib import Path

from gpupca.formats.table import Request, Table
from gpupca.formats.text.reader import KIND, TextTable

__all__ = ["KIND", "read"]


def read(path: Path, request: Request) -> Table:
    return TextTable(path, request)
