"""The device array, which never mixes with host arrays or those of another GPU."""

import operator
import os
import sys
from types import SimpleNamespace

import numpy as np

from tests.standin import machine

METHODS = """
    all any argmax argmin argsort clip conj cumprod cumsum diagonal fill flatten max mean min prod ravel
    repeat reshape round sort squeeze std sum swapaxes take trace transpose var view
""".split()  # noqa: SIM905
UNARY = ["abs", "invert", "neg", "pos"]
COMPARISONS = ["eq", "ge", "gt", "le", "lt", "ne"]
BINARY = ["add", "and", "floordiv", "lshift", "mod", "mul", "or", "pow", "rshift", "sub", "truediv", "xor"]


class ndarray:
    __slots__ = "__weakref__", "_memory", "_values"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, values):
        if (values.dtype.kind not in "biufc" and values.dtype.name != "bfloat16") or values.dtype.char in "gG":
            raise ValueError(f"Unsupported dtype {values.dtype}")
        if not values.dtype.isnative:
            raise machine.Misuse("a GPU reads only its own byte order")
        root = machine.owner(values)
        self._values = values
        self._memory = machine.current.allocations.get(id(root)) or machine.Memory(root)

    device = property(lambda self: machine.Device(self._memory.gpu.id))
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))
    T = property(lambda self: ndarray(self._values.T))
    mT = property(lambda self: ndarray(self._values.mT))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        function = getattr(sys.modules["cupy"], ufunc.__name__, None)
        if ufunc.__name__.startswith(("greater", "less", "equal", "not_equal")):  # NumPy makes their scalars arrays.
            inputs = [x.item() if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
        return function(*inputs, **options) if function and method == "__call__" else NotImplemented

    def __array_function__(self, function, types, args, options):
        module = sys.modules["cupy.linalg" if "linalg" in function.__module__ else "cupy"]
        ours = getattr(module, function.__name__, None)
        return ours(*args, **options) if ours and np.ndarray not in types else NotImplemented

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __repr__(self):
        return repr(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, ndarray | np.ndarray | list) for part in parts):
            return wrap(values_of(self)[_index(parts)])
        return ndarray(self._values[parts if ... in parts else (*parts, ...)])  # a view needs no kernel

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple):
            raise TypeError(f"Unsupported type {type(value)}")
        with np.errstate(all="ignore"):
            values_of(self)[_index(key if isinstance(key, tuple) else (key,))] = values_of(value)

    def __matmul__(self, other):
        return matmul(self, other) if isinstance(other, ndarray | np.ndarray) else NotImplemented

    def __rmatmul__(self, other):
        return matmul(other, self)

    def dot(self, other):
        return matmul(self, other)

    def astype(self, dtype, order="K", copy=True):
        if not copy and self.dtype == dtype and order == "K":
            return self
        return call(np.ndarray.astype, self, dtype, order=order, copy=copy)

    def copy(self, order="C"):
        return ndarray(self._values.copy(order))

    def nonzero(self):
        self._memory.gpu.waits += 1
        return call(np.nonzero, self)

    def get(self, stream=None, order="C", out=None, blocking=True):
        stream = stream or machine.get_current_stream()
        if out is None or blocking:
            stream.synchronize()
            self._memory.gpu.waits += 1
        if out is None:
            self._memory.gpu.downloaded += self.nbytes
            return self._values.copy(order)
        self._queue(out, stream, upload=False)
        if blocking:
            stream.synchronize()
        return out

    def set(self, arr, stream=None):
        self._queue(arr, stream or machine.get_current_stream(), upload=True)

    def _queue(self, host, stream, upload):
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"A copy needs a NumPy array of {self.dtype}")
        if host.shape != self.shape:
            raise ValueError("Shape mismatch")
        if not (host.flags.c_contiguous and self.flags.c_contiguous):
            raise machine.Misuse("a queued copy through a temporary array")
        stream.copy(self._memory, self._values, host, upload)


def _index(parts):
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        machine.gpu().waits += 1
    return tuple(values_of(part) if isinstance(part, ndarray) else part for part in parts)


def values_of(x):
    """What NumPy should be given for an argument of a CuPy function."""
    if isinstance(x, ndarray):
        if x._memory.gpu is not machine.gpu():
            raise ValueError(f"The device where the array resides ({x.device.id}) is different from the current device")
        if (stream := machine.get_current_stream()).queue:
            stream.run()
        return x._values
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(x)(map(values_of, x)) if type(x) in (list, tuple) else x


def wrap(result):
    if isinstance(result, np.ndarray | np.generic):
        return ndarray(np.asarray(result))
    if isinstance(result, tuple | list):
        return (list if isinstance(result, list) else tuple)(map(wrap, result))
    return result


def call(function, *args, **options):
    if refused := options.keys() & {"where", "initial", "correction", "device", "stable"}:
        raise TypeError(f"Wrong arguments {refused}")
    with np.errstate(all="ignore"):
        result = function(*values_of(args), **{name: values_of(value) for name, value in options.items()})
    return options["out"] if options.get("out") is not None else wrap(result)


def to_tf32(values, truncate=False):
    bits = values.view(np.uint32)
    rounded = ((bits + np.uint32(0 if truncate else 0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
    return np.where(np.isfinite(values), rounded, values)


def matmul(a, b, out=None):
    if not (isinstance(a, ndarray) and isinstance(b, ndarray)):
        raise TypeError("A product needs two device arrays")
    if np.promote_types(a.dtype, b.dtype) == np.float32 and int(os.environ.get("CUPY_TF32", "0")):
        a, b = (call(to_tf32, x.astype(np.float32)) for x in (a, b))
    return call(np.matmul, a, b, out=out)


def _method(function):
    return lambda self, *args, **options: call(function, self, *args, **options)


def _operator(function, swap=False, in_place=False):
    def apply(self, other):
        if not (isinstance(other, ndarray | np.ndarray) or np.isscalar(other)):
            return NotImplemented
        result = call(function, other, self) if swap else call(function, self, other)
        return self if in_place else result

    return apply


def _define():
    for name in "shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "flags":
        setattr(ndarray, name, property(operator.attrgetter(f"_values.{name}")))
    for name in METHODS:
        setattr(ndarray, name, _method(getattr(np.ndarray, name)))
    for name in UNARY:
        setattr(ndarray, f"__{name}__", _method(getattr(operator, name)))
    for name in COMPARISONS + BINARY:
        setattr(ndarray, f"__{name}__", _operator(getattr(operator, f"__{name}__")))
    for name in BINARY:
        setattr(ndarray, f"__r{name}__", _operator(getattr(operator, f"__{name}__"), swap=True))
        setattr(ndarray, f"__i{name}__", _operator(getattr(operator, f"__i{name}__"), in_place=True))
    for name in "__bool__", "__float__", "__int__", "item", "tolist":
        setattr(ndarray, name, lambda self, name=name: getattr(self.get(), name)())


_define()
