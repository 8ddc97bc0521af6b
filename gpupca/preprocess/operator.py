"""The preprocessed matrix as solvers see it: an operator A of shape (n_vectors, dim), never held whole.

`RowOperator` is the matrix itself, read in blocks of rows. `ColumnOperator`, in `columns.py`, is its transpose, read in
blocks of columns. A solver finds A's right singular vectors without knowing which it has. A public method is a pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import add
from typing import Any, NamedTuple, Self

import numpy as np

from gpupca._types import F32, F64, Array, DType, HostArray, T, is_sparse
from gpupca.backends.protocol import Backend, Feed, Precision, ScatterSum
from gpupca.error_model.summation import RoundingError, RoundingSample
from gpupca.error_model.tensor_cores import TensorCoreSample
from gpupca.preprocess.means import sparse_moments
from gpupca.preprocess.moments import Moments
from gpupca.preprocess.steps import (
    SMALL_MEAN,
    BlockPreprocessor,
    BlockSteps,
    Preprocessing,
    shift_from_sample,
    shift_near,
)
from gpupca.preprocess.validation import refuse_bad_values
from gpupca.sources.base import BlockReader, add_each
from gpupca.sources.csr import dense

BlockWork = Callable[[Backend, Iterator[Array]], T]
Factory = Callable[[Backend, DType], BlockPreprocessor]  # makes a preprocessor on each device
_SAMPLE_VALUES = 2**16  # from which the first shift is taken
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 8, 256


class Scatter(NamedTuple):
    matrix: Array  # A.T @ A, (dim, dim), float64, on the device
    moments: Moments
    rounding: RoundingError


class NormalOperator(NamedTuple):
    """A.T @ A, for repeated products. Sparse blocks stay sparse."""

    apply: Callable[[Array, DType], Array]  # to float64 columns, (dim, m), with products in the given dtype
    norm: float  # Frobenius, of what is really multiplied, which sets the rounding error


@dataclass(frozen=True, eq=False)
class CenteredOperator(ABC):
    reader: BlockReader
    preprocessing: Preprocessing
    steps: BlockSteps
    n_samples: float  # the total weight
    is_chunk: bool = False  # of a stream

    @property
    def backend(self) -> Backend:
        return self.reader.backend

    @property
    def n_vectors(self) -> int:
        return self.reader.source.shape[self.reader.blocking.axis]

    @property
    def dim(self) -> int:
        return self.reader.source.shape[1 - self.reader.blocking.axis]

    def scatter(self, precision: Precision, seed: int = 0) -> Scatter:
        """Chunks whose scatter matrices are to be added need different seeds."""
        # Dask sends `work` to its workers, so it must not refer to this object, which holds the whole source.
        new_preprocessor = self._preprocessors()
        dim = self.dim
        new_sample = partial(TensorCoreSample, precision, self.n_vectors, seed) if precision.run else None

        def work(backend: Backend, feed: Feed) -> tuple[ScatterSum, Any]:
            preprocessor = new_preprocessor(backend, precision.dtype)
            sample = new_sample() if new_sample else RoundingSample(precision)
            total = ScatterSum(backend.xp.zeros((dim, dim)), precision, sample)
            sums = None
            for span, raw in feed:
                sums = _accumulated(sums, backend.add_scatter(total, raw, span, preprocessor))
            return total, sums

        total, sums = self._fold(work, add_each)
        total.sample.correct(total.matrix)
        moments, norms, excess = self._centre_scatter(total.matrix, sums, precision.dtype)
        return Scatter(total.matrix, moments, total.sample.error(self.backend, norms, excess))

    def moments(self, dtype: DType) -> Moments:
        if self.reader.source.nonzeros is None:
            return self._dense_moments(dtype)
        return self._checked_moments(*sparse_moments(self.reader, self.steps, self.n_samples), dtype)

    @abstractmethod
    def r_factor(self, tsqr: BlockWork[Array], merge: Callable[[Array, Array], Array]) -> tuple[Array, Moments]:
        """A small R with R.T @ R == A.T @ A, given the two steps that reduce blocks to their QR triangle."""

    @abstractmethod
    def fold_product(self, vectors: Array, moments: Moments, work: BlockWork[T], merge: Callable[[T, T], T]) -> T:
        """Run `work` on the blocks of rows of A @ vectors, in float64."""

    @abstractmethod
    def normal_operator(self, moments: Moments) -> NormalOperator:
        """This takes no pass, but each product with the result does."""

    @abstractmethod
    def components(self, moments: Moments, vectors: Array, values: HostArray, k: int, dtype: DType) -> HostArray:
        """(k, d): the principal components of these singular pairs, and then rows of zeros."""

    def recentred(self, moments: Moments) -> Self:
        """The same operator, with what an earlier pass has learnt of the mean."""
        return self

    @abstractmethod
    def _preprocessors(self) -> Factory:
        """For passes that take the moments too."""

    @abstractmethod
    def _centre_scatter(self, products: Array, sums: Any, dtype: DType) -> tuple[Moments, Array, Array]:
        """Turn the shifted blocks' products into A.T @ A, in place. The arrays are for `RoundingSample.error`."""

    @abstractmethod
    def _dense_moments(self, dtype: DType) -> Moments: ...

    @property
    def _fold(self) -> Callable[..., Any]:
        """Begins a pass, as `Backend.fold` without its blocks."""
        return partial(self.reader.source.fold, self.backend, self.reader.begin_pass())

    def _fold_dense(
        self, dtype: DType, work: BlockWork[T], merge: Callable[[T, T], T], factory: Factory | None = None
    ) -> tuple[T, Any]:
        """Run `work` on the blocks that `scatter` multiplies, or that `factory`'s preprocessors give. Also the sums."""
        new_preprocessor = factory or self._preprocessors()

        def with_sums(backend: Backend, feed: Feed) -> tuple[T, Any]:
            preprocessor = new_preprocessor(backend, dtype)
            sums = None

            def preprocess(span_and_raw: tuple[slice, Array]) -> Array:
                nonlocal sums
                block, own = preprocessor.for_scatter(span_and_raw[1], span_and_raw[0])
                sums = _accumulated(sums, own)
                return block

            return work(backend, map(preprocess, feed)), sums

        def merge_both(first: tuple[T, Any], second: tuple[T, Any]) -> tuple[T, Any]:
            return merge(first[0], second[0]), first[1] + second[1]

        return self._fold(with_sums, merge_both)

    def _checked_moments(self, shift: HostArray, sums: HostArray, squares: HostArray, dtype: DType) -> Moments:
        moments = Moments(self.preprocessing, self.n_samples, shift, sums, squares)
        if not squares.max() < np.inf:
            refuse_bad_values(self.reader, allow_nan=self.steps.fill is not None)
        moments.check_range(F64 if dtype == F64 else F32, self.is_chunk)
        return moments

    def _minimal_shift(self, moments: Moments) -> tuple[BlockSteps, HostArray, float]:
        """Steps that shift only where the mean is large, since a shift costs a copy of each block.

        Also returns the offset from that shift to the centre, and the Frobenius norm of what is then multiplied.
        """
        n = self.n_samples
        total = moments.sum_squares.sum()
        shift = moments.shift
        if self.reader.source.nonzeros is not None:
            shift = shift * (n * moments.scaled(shift) ** 2 > SMALL_MEAN * moments.sum_squares)
        if n * (moments.scaled(moments.offset + moments.shift) ** 2).sum() <= SMALL_MEAN * total:
            shift = np.zeros_like(shift)
        offset = moments.offset + (moments.shift - shift)
        norm = (total + n * (moments.scaled(offset) ** 2).sum()) ** 0.5
        return replace(self.steps, shift=shift if shift.any() else None), offset, norm


def _accumulated(total: Any, part: Any) -> Any:
    """Sums by rows are arrays, which add. Those by columns are lists, which join."""
    if total is None:
        return part
    total += part
    return total


class RowOperator(CenteredOperator):
    """A is the preprocessed matrix, (n, d). Its right singular vectors are the components."""

    @cached_property
    def _shifted_steps(self) -> BlockSteps:
        if self.steps.shift is not None:
            return self.steps
        n_rows = min(max(_SAMPLE_VALUES // self.dim, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS, self.reader.blocking.size)
        pieces = map(self.backend.to_host, self.reader.source.sample(n_rows))
        sample = np.concatenate([dense(piece) if is_sparse(piece) else piece for piece in pieces])
        return replace(self.steps, shift=shift_from_sample(np, sample, self.steps.storage_dtype))

    def recentred(self, moments: Moments) -> Self:
        std = (moments.scatter / self.n_samples) ** 0.5
        shift = shift_near(np, moments.mean, std, self.steps.storage_dtype)
        return replace(self, steps=replace(self.steps, shift=shift))

    def _preprocessors(self) -> Factory:
        return partial(BlockPreprocessor, self._shifted_steps)

    def _moments_from(self, sums: Array, squares: Array, dtype: DType) -> Moments:
        assert self._shifted_steps.shift is not None
        to_host = self.backend.to_host
        return self._checked_moments(self._shifted_steps.shift, to_host(sums), to_host(squares), dtype)

    def _dense_moments(self, dtype: DType) -> Moments:
        squares, sums = self._fold_dense(dtype, lambda backend, blocks: sum(map(backend.squares, blocks)), add)
        return self._moments_from(sums, squares, dtype)

    def _centre_scatter(self, products: Array, sums: Array, dtype: DType) -> tuple[Moments, Array, Array]:
        moments = self._moments_from(sums, products.diagonal().copy(), dtype)
        excess = sums / self.n_samples**0.5
        products -= excess[:, None] * excess
        moments.finish_scatter(self.backend, products)
        if moments.factor is not None:
            excess *= self.backend.asarray(moments.factor)
        return moments, self.backend.asarray(moments.scaled(moments.squares**0.5)), excess

    def r_factor(self, tsqr: BlockWork[Array], merge: Callable[[Array, Array], Array]) -> tuple[Array, Moments]:
        r_factor, sums = self._fold_dense(F64, tsqr, merge, partial(_WithIntercept, self._shifted_steps))
        moments = self._moments_from(sums, (r_factor[:, 1:] ** 2).sum(axis=0), F64)
        return moments.finish_r_factor(self.backend, r_factor[1:, 1:]), moments

    def fold_product(self, vectors: Array, moments: Moments, work: BlockWork[T], merge: Callable[[T, T], T]) -> T:
        steps = self.recentred(moments).steps
        put = self.backend.asarray
        scaled = vectors if moments.factor is None else vectors * put(moments.factor)[:, None]
        offset = moments.offset + (moments.shift - steps.shift)
        right = self.backend.xp.concatenate([put(-offset[None]) @ scaled, scaled])
        return self._fold_dense(F64, partial(on_products, work, right), merge, partial(_WithIntercept, steps))[0]

    def normal_operator(self, moments: Moments) -> NormalOperator:
        steps, host_offset, norm = self._minimal_shift(moments)
        offset = self.backend.asarray(host_offset)
        factor = 1.0 if moments.factor is None else self.backend.asarray(moments.factor)[:, None]

        def apply(vectors: Array, dtype: DType) -> Array:
            scaled = vectors * factor
            work = partial(_row_products, steps, scaled, offset @ scaled, dtype)
            total, score_sums = self._fold(work, add_each)
            total -= offset[:, None] * score_sums
            total *= factor
            return total

        return NormalOperator(apply, norm)

    def components(self, moments: Moments, vectors: Array, values: HostArray, k: int, dtype: DType) -> HostArray:
        return as_rows(self.backend, moments, vectors, values, k, dtype)


class _WithIntercept(BlockPreprocessor):
    """Puts a column of ones first. QR projects it out of the others, which centres them exactly."""

    def for_scatter(self, raw: Array, span: slice) -> tuple[Array, Array]:
        block, sums = super().for_scatter(raw, span)
        weights = self.weights(span)
        wider = self.backend.xp.empty((block.shape[0], block.shape[1] + 1), order="F")
        wider[:, 0] = 1 if weights is None else weights**0.5
        wider[:, 1:] = block
        return wider, sums


def _row_products(
    steps: BlockSteps, vectors: Array, at_centre: Array, dtype: DType, backend: Backend, feed: Feed
) -> tuple[Array, Array]:
    xp = backend.xp
    preprocessor = BlockPreprocessor(steps, backend, dtype)
    right = xp.ascontiguousarray(backend.asarray(vectors, dtype))
    at_centre = backend.asarray(at_centre, dtype)
    total = xp.zeros(right.shape)
    score_sums = xp.zeros(right.shape[1])
    for rows, raw in feed:
        weights = preprocessor.weights(rows)
        scores = backend.add_normal_product(total, raw, rows, preprocessor, right, at_centre, weights)
        score_sums += scores.sum(axis=0, dtype=F64)
    return total, score_sums


def on_products(work: BlockWork[T], right: Array, backend: Backend, blocks: Iterator[Array]) -> T:
    right = backend.asarray(right)
    return work(backend, (backend.matmul(block, right) for block in blocks))


def as_rows(backend: Backend, moments: Moments, vectors: Array, values: HostArray, k: int, dtype: DType) -> HostArray:
    """`CenteredOperator.components` where the singular vectors are the components."""
    rows = np.zeros((k, len(vectors)))
    rows[: len(values)] = backend.to_host(vectors).T
    return rows
