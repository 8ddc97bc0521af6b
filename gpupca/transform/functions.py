"""What a model computes from one block of new rows."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from gpupca._types import Array, DType
from gpupca.backends.protocol import Backend
from gpupca.model import Model
from gpupca.preprocess.steps import BlockPreprocessor, BlockSteps
from gpupca.sources.base import ALL


class Arithmetic(NamedTuple):
    stored: DType
    sparse: bool
    dtype: DType  # of the products


class BlockFunction(ABC):
    """A model put on one device. It keeps no reference to the model, and lanes may share it."""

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

    @abstractmethod
    def __call__(self, raw: Array) -> Array:
        """One row of results for each row. A non-finite value in a row must give one in its results."""


class Projection(BlockFunction):
    """Scores before whitening; with `columns`, the part of them that those columns give."""

    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic, columns: slice = ALL) -> None:
        stored, sparse, dtype = arithmetic
        axes = model.components[:, columns]
        steps, offset = model.preprocessing.for_new_rows(stored, sparse, columns)
        self.backend = backend
        self.preparer = BlockPreprocessor(steps, backend, dtype)
        self.axes = backend.asarray(axes, dtype)
        self.offset = backend.asarray(offset, dtype)  # what the shift left of the centre
        self._at_centre = backend.asarray(np.einsum("ij,j->i", axes, offset), dtype) if offset.any() else None
        self._right = self.axes.T if axes.size > 2**20 else backend.xp.ascontiguousarray(self.axes.T)

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_features, model.n_components

    def project(self, block: Array) -> Array:
        """Of a block that is already preprocessed."""
        return self._centred(self.backend.matmul(block, self._right))

    def __call__(self, raw: Array) -> Array:
        return self._centred(self.backend.project(raw, ALL, self.preparer, self._right))

    def _centred(self, scores: Array) -> Array:
        if self._at_centre is not None:
            scores -= self._at_centre
        return scores


class Whitening(BlockFunction):
    """From plain scores to the model's own."""

    takes_features = False

    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic) -> None:
        self.backend, self.dtype = backend, arithmetic.dtype
        self._gain = backend.asarray(model.whitening_scale, self.dtype) if model.whiten else None
        self._axes = backend.asarray(model.components, self.dtype) if model.whiten == "zca" else None

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_components, model.n_features if model.whiten == "zca" else model.n_components

    def __call__(self, raw: Array) -> Array:
        scores = raw if self._gain is None else self.backend.asarray(raw, self.dtype) * self._gain
        return scores if self._axes is None else self.backend.matmul(scores, self._axes)


class Scores(BlockFunction):
    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic) -> None:
        self._project, self._whiten = (Projection(model, backend, arithmetic), Whitening(model, backend, arithmetic))

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_features, Whitening.widths(model)[1]

    def __call__(self, raw: Array) -> Array:
        return self._whiten(self._project(raw))


class Reconstruction(BlockFunction):
    """From the model's scores back to features."""

    takes_features = False

    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic) -> None:
        self.backend, dtype = backend, arithmetic.dtype
        self._preparer = BlockPreprocessor(BlockSteps(arithmetic.stored), backend, dtype)
        self._axes, self._zca = backend.asarray(model.components, dtype), model.whiten == "zca"
        gain = model.whitening_scale
        self._colour = backend.asarray(model.is_nonnull / (gain + ~model.is_nonnull), dtype) if model.whiten else None
        self._scale = None if model.scale is None else backend.asarray(model.scale, dtype)
        self._centre = backend.asarray(model.centre, dtype)

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return Whitening.widths(model)[1], model.n_features

    def __call__(self, raw: Array) -> Array:
        scores = self._preparer.unweighted(self._preparer.dense_values(raw))
        if self._zca:
            scores = self.backend.matmul(scores, self._axes.T)
        rows = self.backend.matmul(scores if self._colour is None else scores * self._colour, self._axes)
        if self._scale is not None:
            rows *= self._scale
        rows += self._centre
        return rows
