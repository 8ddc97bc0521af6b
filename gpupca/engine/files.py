"""Files as input."""

import os
from typing import Any

from gpupca.backends.cpu import CPU
from gpupca.engine.options import Options
from gpupca.engine.planning import budget


def scanned(data: Any, options: Options) -> Any:
    """Paths as one scan, suited to the budget, so that every pass of a job reads the same files. All else as it is."""
    parts = data if isinstance(data, (list, tuple)) and data else [data]
    if all(isinstance(part, (str, os.PathLike)) for part in parts):
        from gpupca.formats import scan

        data = scan(data)
    if hasattr(type(data), "suit_budget"):  # what `scan` returns
        data.suit_budget(budget(CPU, options))
    return data
