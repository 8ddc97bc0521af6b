"""What a model computes from one block of new rows: (n, columns), or (members, n, columns) in a batch."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from gpupca._types import Array, DType
from gpupca.backends.protocol import Backend
from gpupca.error_model.summation import divided
from gpupca.model import Model
from gpupca.preprocess.steps import BlockPreprocessor, BlockSteps
from gpupca.sources.base import ALL

SMALL_MODEL = 2**20  # values in components that are cheap to copy


class Arithmetic(NamedTuple):
    stored: DType
    sparse: bool
    dtype: DType  # of the products


class BlockFunction(ABC):
    """A model put on one device. It keeps no reference to the model, and threads may share it."""

    takes_features: ClassVar[bool] = True  # rather than scores

    @abstractmethod
    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic) -> None: ...

    @staticmethod
    @abstractmethod
    def widths(model: Model) -> tuple[int, int]:
        """Columns in and out."""

    @staticmethod
    def suits_float32(model: Model) -> bool:
        return model.suits_float32

    @classmethod
    def allows_nan(cls, model: Model) -> bool:
        return model.missing == "drop" or (cls.takes_features and model.missing == "mean")

    @abstractmethod
    def __call__(self, raw: Array) -> Array:
        """One row of results for each row. A non-finite value in a row must give one in its results."""


class Projection(BlockFunction):
    """Scores before whitening; with `columns`, the part of them that those columns give."""

    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic, columns: slice = ALL) -> None:
        stored, sparse, dtype = arithmetic
        components = model.components[..., columns]
        steps, offset = model.preprocessing.for_new_rows(stored, sparse, columns)
        self.backend = backend
        self.preprocessor = BlockPreprocessor(steps, backend, dtype)
        self.components = backend.asarray(components, dtype)
        self.offset = backend.asarray(offset, dtype)  # from the shift to the centre
        self._at_centre = None
        if offset.any():  # `einsum` makes no float64 copy of float32 components.
            self._at_centre = backend.asarray(np.einsum("...ij,...j->...i", components, offset), dtype)[..., None, :]
        self._right = self.components.mT
        if components.ndim == 2 and components.size <= SMALL_MODEL:
            self._right = backend.xp.ascontiguousarray(self._right)

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_features, model.n_components

    def project(self, block: Array) -> Array:
        """Of a block that is already preprocessed."""
        return self._centred(self.backend.matmul(block, self._right))

    def __call__(self, raw: Array) -> Array:
        return self._centred(self.backend.project(raw, ALL, self.preprocessor, self._right))

    def _centred(self, scores: Array) -> Array:
        if self._at_centre is not None:
            scores -= self._at_centre
        return scores


class Whitening(BlockFunction):
    """From plain scores to the model's own."""

    takes_features = False

    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic) -> None:
        self.backend = backend
        self.dtype = arithmetic.dtype
        self._scale = backend.asarray(model.whitening_scale, self.dtype)[..., None, :] if model.whiten else None
        self._components = backend.asarray(model.components, self.dtype) if model.whiten == "zca" else None

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_components, model.n_features if model.whiten == "zca" else model.n_components

    def __call__(self, raw: Array) -> Array:
        scores = raw if self._scale is None else self.backend.asarray(raw, self.dtype) * self._scale
        return scores if self._components is None else self.backend.matmul(scores, self._components)


class Scores(BlockFunction):
    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic) -> None:
        self._project = Projection(model, backend, arithmetic)
        self._whiten = Whitening(model, backend, arithmetic)

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_features, Whitening.widths(model)[1]

    def __call__(self, raw: Array) -> Array:
        return self._whiten(self._project(raw))


class Reconstruction(BlockFunction):
    """From the model's scores back to features."""

    takes_features = False

    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic) -> None:
        def as_row(vector: Array) -> Array:
            return backend.asarray(vector, arithmetic.dtype)[..., None, :]

        self.backend = backend
        self._preprocessor = BlockPreprocessor(BlockSteps(arithmetic.stored), backend, arithmetic.dtype)
        self._components = backend.asarray(model.components, arithmetic.dtype)
        self._is_zca = model.whiten == "zca"
        self._unwhiten = as_row(divided(1.0, model.whitening_scale)) if model.whiten else None
        self._scale = None if model.scale is None else as_row(model.scale)
        self._centre = as_row(model.centre)

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return Whitening.widths(model)[1], model.n_features

    def __call__(self, raw: Array) -> Array:
        scores = self._preprocessor.unweighted(self._preprocessor.dense_values(raw))
        if self._is_zca:
            scores = self.backend.matmul(scores, self._components.mT)
        rows = self.backend.matmul(scores if self._unwhiten is None else scores * self._unwhiten, self._components)
        if self._scale is not None:
            rows *= self._scale
        rows += self._centre
        return rows
