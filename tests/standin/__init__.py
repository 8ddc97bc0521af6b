"""A strict stand-in for CuPy, so that the real CUDA backend runs in tests with no GPU.

It computes with NumPy, and refuses what CuPy refuses. It shows nothing about speed.
"""

import os
import sys
from contextlib import contextmanager
from unittest.mock import patch

from tests.standin import libraries, machine, modules

BACKEND = "gpupca.backends.cuda."
_bound = {}  # the backend's modules as imported over the stand-in, kept from one use to the next


@contextmanager
def installed(gpus=1, **gpu):
    """Make `import cupy` give the stand-in, and yield its Machine, through which tests inject faults.

    Keywords set the fields of each Gpu.
    """
    before, outer = _remove_modules(), machine.current
    _add_modules(modules.MODULES | _bound)
    machine.current = machine.Machine([machine.Gpu(i, **gpu) for i in range(gpus)])
    _forget_gpus()
    try:
        with patch.dict(os.environ, CUPY_CACHE_IN_MEMORY="1"):  # It fills no kernel cache.
            yield machine.current
    finally:
        _forget_gpus()
        _bound.update({name: module for name, module in _remove_modules().items() if name.startswith(BACKEND)})
        _add_modules(before)
        machine.current = outer


def _forget_gpus():
    if backend := sys.modules.get(BACKEND + "backend"):
        backend.OPENED.clear()
        backend.FAILED.clear()
        backend.products._float32 = libraries.CUBLAS["CUBLAS_COMPUTE_32F"]


def _remove_modules():
    removed = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(("cupy", BACKEND))}
    for name in removed:
        if name.startswith(BACKEND):
            vars(sys.modules[BACKEND[:-1]]).pop(name.removeprefix(BACKEND), None)
    return removed


def _add_modules(added):
    sys.modules.update(added)
    for name, module in added.items():
        if name.startswith(BACKEND):
            setattr(sys.modules[BACKEND[:-1]], name.removeprefix(BACKEND), module)
