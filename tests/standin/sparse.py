"""cupyx.scipy.sparse: CSR and CSC matrices, of float values only."""

from types import SimpleNamespace

import numpy as np
import scipy.sparse

from tests.standin import machine
from tests.standin.arrays import ndarray, values_of, wrap


def issparse(x):
    return isinstance(x, spmatrix)


def sparseToDense(x):
    if not x.has_canonical_format:
        raise machine.Misuse("sparseToDense does not add duplicates")
    return ndarray(x._scipy().toarray(order="F"))


def vstack(blocks, format=None):
    return csr_matrix(scipy.sparse.vstack([block._scipy() for block in blocks], format))


class spmatrix:
    __array_priority__ = 101
    ndim = 2

    def __init__(self, arg1, shape=None, dtype=None, copy=False):
        if isinstance(arg1, tuple) and len(arg1) == 3:
            machine.gpu().waits += 1  # it checks the indptr
        elif isinstance(arg1, tuple):
            arg1 = scipy.sparse.csr_matrix(arg1)
        if scipy.sparse.issparse(arg1):
            arg1 = arg1.asformat(self.format)
            shape, arg1 = arg1.shape, wrap((arg1.data.copy(), arg1.indices.copy(), arg1.indptr.copy()))
        if not all(isinstance(part, ndarray) and part.ndim == 1 for part in arg1):
            raise ValueError("data, indices, and indptr should be 1-D")
        self.data, self.indices, self.indptr = (part.copy() if copy else part for part in arg1)
        self.data = self.data.astype(dtype or self.data.dtype, copy=False)
        if self.data.dtype.char not in "?fdFD":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")
        self.shape = tuple(shape)
        self._canonical = None

    dtype = property(lambda self: self.data.dtype)
    nnz = property(lambda self: self.data.size)
    T = property(lambda self: self.transpose())

    @property
    def has_canonical_format(self):
        if self._canonical is None:
            machine.gpu().waits += 1
            self._canonical = bool(self._scipy().has_canonical_format)
        return self._canonical

    @has_canonical_format.setter
    def has_canonical_format(self, value):
        self._canonical = value

    def _scipy(self):
        arrays = values_of((self.data, self.indices, self.indptr))
        return getattr(scipy.sparse, f"{self.format}_matrix")(arrays, shape=self.shape)

    def _with(self, data, kind=None, shape=None):
        matrix = object.__new__(kind or type(self))
        vars(matrix).update(vars(self), data=data, shape=shape or self.shape)
        return matrix

    def get(self):
        arrays = self.data.get(), self.indices.get(), self.indptr.get()
        return getattr(scipy.sparse, f"{self.format}_matrix")(arrays, shape=self.shape)

    def copy(self):
        return type(self)(self._scipy())

    def astype(self, dtype, copy=True):
        return self if not copy and self.dtype == dtype else self._with(self.data.astype(dtype))

    def transpose(self):
        return self._with(self.data, csc_matrix if self.format == "csr" else csr_matrix, self.shape[::-1])

    def tocsr(self, copy=False):
        return self if self.format == "csr" and not copy else csr_matrix(self._scipy())

    def tocsc(self, copy=False):
        return self if self.format == "csc" and not copy else csc_matrix(self._scipy())

    def tocoo(self):
        entries = self._scipy().tocoo(copy=True)
        return SimpleNamespace(row=wrap(entries.row), col=wrap(entries.col), data=wrap(entries.data))

    def sum_duplicates(self):
        if not self.has_canonical_format:
            tidy = self._scipy().copy()
            tidy.sum_duplicates()
            self.__init__(tidy)

    def __getitem__(self, key):
        return type(self)(self._scipy()[values_of(key)])

    def __sub__(self, other):
        return csr_matrix(self._scipy() - other._scipy())

    def __matmul__(self, other):
        if issparse(other):  # reported to give zeros at times, so here it always does
            return csr_matrix(scipy.sparse.csr_matrix((self.shape[0], other.shape[1]), dtype=self.dtype))
        self.sum_duplicates()
        return ndarray(np.asfortranarray(self._scipy() @ values_of(other)))


class csr_matrix(spmatrix):
    format = "csr"


class csc_matrix(spmatrix):
    format = "csc"
