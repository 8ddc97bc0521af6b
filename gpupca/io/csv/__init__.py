"""Delimited text, as people save it."""

from pathlib import Path

from gpupca.io.csv.reader import KIND, TextTable
from gpupca.io.table import ReadOptions, Table

__all__ = ["KIND", "read"]


def read(path: Path, options: ReadOptions) -> Table:
    return TextTable(path, options)
