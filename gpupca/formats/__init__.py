"""Users' files: `scan` reads them and `writer` writes them. Each format's library loads when it is needed."""

from gpupca.formats.scanning import Scan, scan
from gpupca.formats.writers import writer

__all__ = ["Scan", "scan", "writer"]
