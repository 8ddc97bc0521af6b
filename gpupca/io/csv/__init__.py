"""Delimited text, as people save it."""

from gpupca.io.csv.reader import KIND, TextTable

__all__ = ["KIND", "read"]

read = TextTable
