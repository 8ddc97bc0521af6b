"""Users' files: `scan` reads them and `write` writes them. Each format's library loads when it is needed."""

from gpupca.io.scanning import Scan, scan
from gpupca.io.writers import write

__all__ = ["Scan", "scan", "write"]
