"""The preprocessed matrix transposed, read in blocks of columns: the operator for wide data."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import add

import numpy as np

from gpupca._types import F64, Array, DType, HostArray, T
from gpupca.backends.protocol import Backend, Feed
from gpupca.backends.sparse import transposed
from gpupca.preprocess.moments import Moments
from gpupca.preprocess.operator import BlockWork, CenteredOperator, Factory, NormalOperator, on_products
from gpupca.preprocess.steps import BlockPreprocessor, BlockSteps, Preprocessing, shift_from_sample

_SAMPLE_ROWS = 16  # from which a block's shift is taken


class ColumnOperator(CenteredOperator):
    """A is (d, n). Its right singular vectors are the normalised scores, and centring is a projection of them."""

    def _preprocessors(self) -> Factory:
        return partial(_ColumnPreprocessor, self.preprocessing, self.n_samples, self.steps)

    def _moments_from(self, sums: list[Array], dtype: DType) -> Moments:
        shift, totals, squares = np.concatenate([self.backend.to_host(part) for part in sums], axis=1)
        return self._checked_moments(shift, totals, squares, dtype)

    def _dense_moments(self, dtype: DType) -> Moments:
        _, sums = self._fold_dense(dtype, lambda _, blocks: len(deque(blocks, maxlen=0)), add)
        return self._moments_from(sums, dtype)

    def _centre_scatter(self, products: Array, sums: list[Array], dtype: DType) -> tuple[Moments, Array, Array]:
        xp = self.backend.xp
        moments = self._moments_from(sums, dtype)
        norms = products.diagonal() ** 0.5
        if self.preprocessing.center:  # (I - u u') G (I - u u'), as one update of rank 2
            unit = self._mean_direction()
            image = products @ unit
            image -= unit * (unit @ image / 2)
            products -= xp.stack([unit, image], axis=1) @ xp.stack([image, unit])
        return moments, norms, xp.zeros(self.dim)  # What was taken off is at right angles to every vector.

    def r_factor(self, tsqr: BlockWork[Array], merge: Callable[[Array, Array], Array]) -> tuple[Array, Moments]:
        r_factor, sums = self._fold_dense(F64, tsqr, merge)
        moments = self._moments_from(sums, F64)
        return self._centred(r_factor.T).T, moments

    def fold_product(self, vectors: Array, moments: Moments, work: BlockWork[T], merge: Callable[[T, T], T]) -> T:
        return self._fold_dense(F64, partial(on_products, work, self._centred(vectors.copy())), merge)[0]

    def normal_operator(self, moments: Moments) -> NormalOperator:
        steps, _, norm = self._minimal_shift(moments)
        new_preprocessor = partial(_ColumnPreprocessor, self.preprocessing, self.n_samples, steps)
        squared_factor = None if moments.factor is None else self.backend.asarray(moments.factor**2)

        def apply(vectors: Array, dtype: DType) -> Array:
            left = self._weighted(self._centred(vectors.copy()))
            work = partial(_column_products, new_preprocessor, left, squared_factor, dtype)
            return self._centred(self._weighted(self._fold(work, add)))

        return NormalOperator(apply, norm)

    def components(self, moments: Moments, vectors: Array, values: HostArray, k: int, dtype: DType) -> HostArray:
        """A @ v / s."""
        steps = self._minimal_shift(moments)[0]
        new_preprocessor = partial(_ColumnPreprocessor, self.preprocessing, self.n_samples, steps)
        left = self._weighted(self._centred(vectors / self.backend.asarray(values)))
        factor = moments.factor
        product_dtype = dtype if self.reader.source.nonzeros is None else F64  # A sparse product is one long sum.

        def work(backend: Backend, feed: Feed) -> Feed:
            preprocessor = new_preprocessor(backend, product_dtype)
            right = backend.asarray(left, product_dtype)
            factors = None if factor is None else backend.asarray(factor, product_dtype)
            for columns, raw in feed:
                piece = backend.project(raw, columns, preprocessor, right)
                yield columns, piece if factors is None else piece * factors[columns, None]

        components = np.zeros((k, self.n_vectors), dtype)
        if len(values):
            self.reader.source.map(self.backend, self.reader.begin_pass(), work, components[: len(values)].T)
        return components

    def _mean_direction(self) -> Array:
        return self._weighted(self.backend.xp.full((self.dim, 1), self.n_samples**-0.5))[:, 0]

    def _centred(self, matrix: Array) -> Array:
        """Project the direction of the mean out of each column, in place."""
        if self.preprocessing.center:
            unit = self._mean_direction()
            matrix -= unit[:, None] * (unit @ matrix)
        return matrix

    def _weighted(self, matrix: Array) -> Array:
        weights = self.steps.weights
        return matrix if weights is None else matrix * weights.on(self.backend).values.astype(F64)[:, None] ** 0.5


class _ColumnPreprocessor(BlockPreprocessor):
    """Gives its blocks transposed."""

    def __init__(
        self, preprocessing: Preprocessing, n_samples: float, steps: BlockSteps, backend: Backend, dtype: DType
    ) -> None:
        super().__init__(steps, backend, dtype)
        self._preprocessing = preprocessing
        self._n_samples = n_samples

    def for_scatter(self, raw: Array, span: slice) -> tuple[Array, list[Array]]:
        """A block holds every row of its columns, so it is measured and scaled at once."""
        xp = self.backend.xp
        preprocessing = self._preprocessing
        values = self.dense_values(raw, span)
        if self.shift is None:
            sample = values[:: (len(values) // _SAMPLE_ROWS) | 1]
            shift = shift_from_sample(xp, sample, preprocessing.storage_dtype).astype(self.exact_dtype)
        else:
            shift = self.shift[span]
        block, sums = self.weighted(values, shift)
        if not isinstance(preprocessing.scale, bool):
            preprocessing = replace(preprocessing, scale=self.backend.asarray(preprocessing.scale[span]))
        moments = Moments(preprocessing, self._n_samples, shift.astype(F64), sums, self.backend.squares(block))
        if not preprocessing.center:
            block, _ = self.weighted(values, xp.zeros_like(shift))
        if moments.factor is not None:
            block *= moments.factor.astype(block.dtype)
        return block.T, [xp.stack([moments.shift, moments.sums, moments.squares])]

    def for_product(self, raw: Array, span: slice) -> Array:
        return transposed(self.unweighted(raw, span))


def _column_products(
    new_preprocessor: Factory,
    vectors: Array,
    squared_factor: Array | None,
    dtype: DType,
    backend: Backend,
    feed: Feed,
) -> Array:
    preprocessor = new_preprocessor(backend, dtype)
    right = backend.asarray(vectors, dtype)
    weights = None if squared_factor is None else backend.asarray(squared_factor, dtype)
    total = backend.xp.zeros(right.shape)
    for columns, raw in feed:
        own = None if weights is None else weights[columns]
        backend.add_normal_product(total, raw, columns, preprocessor, right, None, own)
    return total
