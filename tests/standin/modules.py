"""The stand-in's namespaces. A test holds every name here against the real CuPy."""

from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.standin import arrays, kernels, libraries, machine, sparse
from tests.standin.arrays import call, ndarray

# Their first argument is an array or a scalar.
FUNCTIONS = """
    abs absolute add all allclose amax amin any append arccos argmax argmin argsort around array_equal
    array_split atleast_1d atleast_2d average bincount
    bitwise_and broadcast_to cbrt ceil clip copy copysign copyto
    count_nonzero cos cumprod cumsum diag diagflat diagonal diff divide equal exp exp2 expand_dims
    fill_diagonal flip floor floor_divide fmax fmin frexp full_like greater greater_equal hypot isclose
    isfinite isin isinf isnan ldexp less less_equal log log10 log1p log2 logical_and logical_not logical_or
    max maximum mean median min minimum moveaxis multiply nan_to_num nanmax nanmean nanmedian nanmin nanstd
    nansum nanvar negative not_equal ones_like outer pad power prod ptp ravel reciprocal repeat reshape rint
    roll round searchsorted sign signbit sin sort split sqrt square squeeze std subtract sum swapaxes take
    take_along_axis tile trace transpose tril triu trunc var zeros_like
""".split()  # noqa: SIM905
WAITING = ["argwhere", "flatnonzero", "nonzero", "unique"]  # the result's size depends on the values
MAKERS = """
    arange column_stack concatenate diag_indices einsum eye full hstack identity linspace ones stack
    tril_indices triu_indices vstack zeros
""".split()  # noqa: SIM905
SHARED = """
    bool_ dtype finfo float16 float32 float64 iinfo inf int8 int16 int32 int64 intp issubdtype nan newaxis
    pi promote_types uint8 uint16 uint32 uint64
""".split()  # noqa: SIM905


def _function(function, waits=False):
    def strict(first, *args, **options):
        if isinstance(first, list | tuple):
            raise TypeError(f"Unsupported type {type(first)}")
        machine.gpu().waits += waits
        return call(function, first, *args, **options)

    return strict


def empty(shape, dtype=float, order="C"):
    values = np.empty(arrays.values_of(shape), dtype, order)
    values.ravel("K").view(np.uint8)[:] = 0xFF  # NaN, so that reading it too early shows
    return ndarray(values)


def empty_like(prototype, dtype=None):
    return empty(prototype.shape, dtype or prototype.dtype, "F" if prototype.flags.fnc else "C")


def array(obj, dtype=None, copy=True, order="K"):
    if isinstance(obj, ndarray):
        here = obj._memory.gpu is machine.gpu()
        if not here and order == "K" and not obj.flags.forc:
            raise NotImplementedError("CuPy cannot copy non-contiguous array between devices.")
        return ndarray(np.array(obj._values, dtype, copy=True if copy or not here else None, order=order))
    if isinstance(obj, list | tuple) and obj and all(isinstance(item, ndarray) for item in obj):
        obj = arrays.values_of(obj)
    values = np.array(obj, dtype, order=order)
    machine.gpu().uploaded += values.nbytes
    return ndarray(values)


def asarray(a, dtype=None, order=None):
    result = array(a, dtype, copy=False, order=order or "K")
    return a if isinstance(a, ndarray) and result._values is a._values else result


def _of_array(function):
    def strict(a, *args, **options):
        if not isinstance(a, ndarray):
            raise TypeError(f"Argument 'a' has incorrect type (got {type(a)})")
        return call(function, a, *args, **options)

    return strict


def as_strided(x, shape, strides):
    root = machine.owner(x._values)
    return ndarray(np.ndarray(shape, x.dtype, root.ravel("K").view(np.uint8), x.data.ptr - root.ctypes.data, strides))


def from_dlpack(array):
    """Takes the CUDA tensors that tests make up: objects that hold a device array as `exported`."""
    if array.__dlpack_device__()[0] != 2:
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    return array.exported[...]


def default_rng(seed):
    """CuPy's Generator has fewer methods than NumPy's, and gives other numbers."""
    generator = np.random.Generator(np.random.SFC64(seed))
    methods = ("integers", "random", "standard_normal")
    return SimpleNamespace(**{name: partial(call, getattr(generator, name)) for name in methods})


def _named(*things):
    return {thing.__name__: thing for thing in things}


_RUNTIME = libraries.DATA_TYPES | _named(
    machine.CUDARuntimeError,
    machine.getDevice,
    machine.getDeviceCount,
    machine.getDeviceProperties,
    machine.memGetInfo,
)
CONTENTS = {
    "cupy": {
        **{name: _function(getattr(np, name), name in WAITING) for name in FUNCTIONS + WAITING},
        **{name: partial(call, getattr(np, name)) for name in MAKERS},
        **{name: getattr(np, name) for name in SHARED},
        **_named(ndarray, array, asarray, empty, empty_like, from_dlpack, arrays.matmul, kernels.RawKernel),
        "__version__": "14.2.0",
        "dot": arrays.matmul,
        **{name: _of_array(getattr(np, name)) for name in ("ascontiguousarray", "asfortranarray", "where")},
        "asnumpy": lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a),
        "result_type": lambda *args: np.result_type(*(a.dtype if isinstance(a, ndarray) else a for a in args)),
        "get_default_memory_pool": machine.MemoryPool,
        "get_default_pinned_memory_pool": machine.PinnedMemoryPool,
    },
    "cupy.linalg": {
        **{n: libraries.factorisation(n) for n in ("cholesky", "eigh", "eigvalsh", "inv", "qr", "solve", "svd")},
        "norm": _function(np.linalg.norm),
        "LinAlgError": np.linalg.LinAlgError,
    },
    "cupy.lib": {},
    "cupy.lib.stride_tricks": _named(as_strided),
    "cupy.random": _named(default_rng),
    "cupy.cuda": _named(machine.Device, machine.Event, machine.Stream, machine.get_current_stream),
    "cupy.cuda.device": _named(libraries.get_cublas_handle),
    "cupy.cuda.memory": _named(machine.OutOfMemoryError),
    "cupy.cuda.runtime": _RUNTIME,
    "cupyx": _named(libraries.errstate, machine.empty_pinned),
    "cupyx.cusparse": _named(sparse.sparseToDense),
    "cupyx.scipy": {},
    "cupyx.scipy.sparse": _named(sparse.issparse, sparse.spmatrix, sparse.csr_matrix, sparse.csc_matrix, sparse.vstack),
    "cupy_backends": {},
    "cupy_backends.cuda": {},
    "cupy_backends.cuda.api": {},
    "cupy_backends.cuda.api.runtime": _RUNTIME,
    "cupy_backends.cuda.libs": {},
    "cupy_backends.cuda.libs.cublas": libraries.CUBLAS | _named(libraries.CUBLASError, libraries.gemmStridedBatchedEx),
}


def _modules():
    modules = {}
    for name, contents in CONTENTS.items():
        modules[name] = ModuleType(name)
        vars(modules[name]).update(contents, __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, modules[name])
    return modules


MODULES = _modules()
