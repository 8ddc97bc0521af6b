"""Checks against the installed CuPy that need no GPU: its names and keywords, and its compiler."""

import ast
import importlib
import inspect
import itertools
import os
import re
from pathlib import Path

import pytest

import gpupca
from tests.standin import arrays, machine, modules, sparse

# .ci/cuda-checks sets this, so that a CuPy that fails to import is a failure there and not a skip.
cupy = importlib.import_module("cupy") if os.environ.get("GPUPCA_NEEDS_CUPY") else pytest.importorskip("cupy")

PACKAGE = Path(gpupca.__file__).parent
SOURCES = sorted([*PACKAGE.rglob("*.py"), *(PACKAGE.parent / "bench" / "gpu").glob("*.py")])
ROOTS = {
    "cupy": "cupy",
    "xp": "cupy",
    "cupyx": "cupyx",
    "cublas": "cupy_backends.cuda.libs.cublas",
    "runtime": "cupy_backends.cuda.api.runtime",
}
NEEDS_CUSPARSE = "cupyx.cusparse"  # It cannot be imported without that library. The GPU tests call it.


def resolve(name):
    """The object, importing modules on the way."""
    found, path = None, []
    for part in name.split("."):
        path.append(part)
        found = getattr(found, part) if hasattr(found, part) else importlib.import_module(".".join(path))
    return found


def signature(function):
    """Ufuncs and Cython functions keep their signature in the first line of the docstring."""
    try:
        return inspect.signature(function)
    except ValueError:
        match = re.match(r"[\w.]+\((.*?)\)(?: ->.*)?$", (function.__doc__ or "").partition("\n")[0])
    if not match:
        return None
    parameters = re.sub(r"(?:[\w.]+ )+(?=\w)", "", re.sub(r"=[^,(]*(\([^)]*\))?", "=None", match[1].replace("\\", "")))
    return inspect.signature(eval(f"lambda {parameters}: None"))


def uses(source):
    """Each dotted CuPy name in the source, with its call if it is called."""
    tree = ast.parse(source)
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            name = re.sub(r"^.*\.xp\.", "xp.", ast.unparse(node))
            root, _, rest = name.partition(".")
            if root in ROOTS and not name.startswith(NEEDS_CUSPARSE) and re.fullmatch(r"[\w.]+", rest):
                yield f"{ROOTS[root]}.{rest}", calls.get(node)


def mismatches(source):
    for name, call in uses(source):
        try:
            found = resolve(name)
            known = call and not any(isinstance(a, ast.Starred) for a in call.args) and signature(found)
            if known and all(keyword.arg for keyword in call.keywords):
                known.bind(*call.args, **{keyword.arg: None for keyword in call.keywords})
        except (ImportError, TypeError) as error:
            yield f"{name}: {error}"


def test_every_name_and_keyword_that_we_use_exists():
    assert sum(len(list(uses(path.read_text()))) for path in SOURCES) > 50
    assert [f"{path.name}: {fault}" for path in SOURCES for fault in mismatches(path.read_text())] == []


@pytest.mark.parametrize(
    "mistake",
    [
        "backend.xp.errstate()",
        "xp.linalg.cholesky(a, upper=True)",
        "cupy.sum(a, where=b)",
        "cupy.cuda.Stream(blocking=False)",
        "cublas.gemmStridedBatchedEx(handle, 0, 0)",
    ],
)
def test_the_check_finds_mistakes(mistake):
    assert len(list(mismatches(mistake))) == 1


def test_the_stand_in_has_no_name_that_cupy_lacks():
    for module, contents in modules.CONTENTS.items():
        for name, ours in contents.items() if module != NEEDS_CUSPARSE else ():
            real = resolve(f"{module}.{name}")
            assert not isinstance(ours, int) or ours == real, name
    for ours, real in (
        (arrays.ndarray, cupy.ndarray),
        (sparse.csr_matrix, resolve("cupyx.scipy.sparse.csr_matrix")),
    ):
        assert {name for name in dir(ours) if not name.startswith("_")} <= set(dir(real))


@pytest.mark.parametrize(
    "name",
    [
        *(f"ndarray.{method}" for method in ("get", "set", "astype", "copy")),
        *(f"cuda.Stream.{method}" for method in ("record", "wait_event", "synchronize")),
        *(f"cuda.Event.{method}" for method in ("record", "synchronize")),
        "cuda.Device.synchronize",
        *(f"cuda.MemoryPool.{method}" for method in ("free_bytes", "used_bytes", "get_limit", "free_all_blocks")),
    ],
)
def test_the_stand_ins_methods_take_only_cupys_keywords(name):
    kind, method = name.split(".")[-2:]
    ours = getattr(getattr(arrays if kind == "ndarray" else machine, kind), method)
    assert set(inspect.signature(ours).parameters) <= set(signature(resolve(f"cupy.{name}")).parameters)


def test_the_stand_ins_gemm_takes_cupys_arguments_in_order():
    name = "cupy_backends.cuda.libs.cublas"
    ours, real = modules.CONTENTS[name]["gemmStridedBatchedEx"], resolve(f"{name}.gemmStridedBatchedEx")
    assert list(signature(ours).parameters) == list(signature(real).parameters)


def test_the_kernels_compile_for_a_real_device():
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy_backends.cuda.libs import nvrtc

    from gpupca.backends.cuda import columns

    arithmetic = [
        ("float32", "float16"),
        ("float32", "float32"),
        ("float64", "float32"),
        ("float64", "float64"),
    ]
    cases = [
        *zip(columns.C_TYPES, itertools.cycle(arithmetic), strict=False),
        ("uint8", ("float64", "float16")),
    ]
    for (stored, types), gpu in zip(cases, itertools.cycle(["sm_90", "sm_75", "sm_89"]), strict=False):
        program = nvrtc.createProgram(columns.source(stored, *types), "columns.cu", [], [])
        try:
            nvrtc.compileProgram(program, [f"-arch={gpu}", f"-I{find_nvidia_header_directory('cudart')}"])
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        binary = nvrtc.getCUBIN(program)
        nvrtc.destroyProgram(program)
        assert all(name in binary for name in (b"shift_columns", b"square_columns", b"round_columns"))
