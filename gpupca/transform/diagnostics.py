"""How well new rows agree with a model. T² is the distance within its span, and Q that from it."""

from dataclasses import replace

from gpupca._types import F64, Array, is_sparse
from gpupca.backends.protocol import Backend
from gpupca.backends.sparse import summed, with_values
from gpupca.error_model.summation import divided
from gpupca.model import Model, conventions, ppca
from gpupca.sources.csr import dense
from gpupca.transform.functions import Arithmetic, BlockFunction, Projection


def for_squares(model: Model) -> Model:
    """The model, with float64 results if squared distances would leave float32's range."""
    return model if model.dtype == F64 or 1e-25 < model.total_variance < 1e25 else replace(model, dtype=F64)


class _Diagnostic(BlockFunction):
    """Splits each preprocessed row into its scores and a residual at right angles. Null components hold no score."""

    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic) -> None:
        if arithmetic.sparse:  # Their Q is a difference of squares.
            arithmetic = arithmetic._replace(dtype=F64)
        self.backend = backend
        self.dtype = arithmetic.dtype
        self._projection = Projection(model, backend, arithmetic)
        self._components = self._projection.components
        self._inverse_std = backend.asarray(divided(model.is_nonnull, model.component_std), self.dtype)
        self._rank = model.rank
        self._complete = model.rank == model.n_features
        if arithmetic.sparse:
            self._overlaps = backend.matmul(self._components, self._components.T)

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_features, 1

    @staticmethod
    def suits_float32(model: Model) -> bool:
        """The residual is a difference, which float32 loses when the components hold nearly everything."""
        total = model.total_variance
        d = model.n_features
        if not (model.suits_float32 and 1e-20 < total < 1e20):
            return False
        # What float32 loses must be small beside the residual, or below what the stored values can show.
        visible = max(model.tail_norms[0], d * ppca.least_variance(model) / model.tol**2)
        return model.rank == d or bool(conventions.float32_suffices(total**0.5, visible**0.5, model.tol))

    def split(self, raw: Array) -> tuple[Array, Array]:
        block = self._projection.preprocessor.unweighted(raw)
        scores = self._projection.project(block)
        if self._rank < scores.shape[1]:
            scores[:, self._rank :] *= 0  # NaN stays NaN.
        return block, scores

    def t2(self, scores: Array) -> Array:
        return self.squared_norms(scores * self._inverse_std)

    def q(self, block: Array, scores: Array) -> Array:
        if self._complete:
            return 0 * abs(scores[:, 0])  # NaN stays NaN.
        if is_sparse(block):
            return self._sparse_q(block, scores)
        return self.squared_norms(self.residual(block, scores))

    def residual(self, block: Array, scores: Array) -> Array:
        """Of a dense block, with the opposite sign."""
        residual = self.backend.matmul(scores, self._components)
        residual -= block
        residual += self._projection.offset
        return residual

    def _sparse_q(self, block: Array, scores: Array) -> Array:
        """The square expanded, since the residual itself is dense. Stored components are not exactly orthonormal."""
        matmul = self.backend.matmul
        offset = self._projection.offset[:, None]
        block = summed(block)
        whole = matmul(with_values(block, block.data**2), self.backend.xp.ones(offset.shape)) - 2 * matmul(
            block, offset
        )
        held = (scores * (2 * scores - matmul(scores, self._overlaps))).sum(axis=1)
        return abs(whole[:, 0] + (offset**2).sum() - held)

    def squared_norms(self, rows: Array) -> Array:
        return self.backend.squares(rows.T)


class HotellingT2(_Diagnostic):
    """The sum of the squared scores, each over its variance."""

    @staticmethod
    def suits_float32(model: Model) -> bool:
        return model.suits_float32

    def __call__(self, raw: Array) -> Array:
        return self.t2(self.split(raw)[1])[:, None]


class SquaredResidual(_Diagnostic):
    """Q: the squared distance from the row to its reconstruction, once both are scaled."""

    def __call__(self, raw: Array) -> Array:
        return self.q(*self.split(raw))[:, None]


class Monitor(_Diagnostic):
    """T² and Q, side by side."""

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_features, 2

    def __call__(self, raw: Array) -> Array:
        block, scores = self.split(raw)
        return self.backend.xp.stack([self.t2(scores), self.q(block, scores)], axis=1)


class LogLikelihood(_Diagnostic):
    def __init__(self, model: Model, backend: Backend, arithmetic: Arithmetic) -> None:
        super().__init__(model, backend, arithmetic)
        component_std, self._noise, self._peak = ppca.density(model)
        self._inverse_std = backend.asarray(1 / component_std, self.dtype)

    def __call__(self, raw: Array) -> Array:
        block, scores = self.split(raw)
        return (self._peak - (self.t2(scores) + self.q(block, scores) / self._noise**2) / 2)[:, None]


class _Contributions(_Diagnostic):
    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_features, model.n_features


class T2Contributions(_Contributions):
    """The squares of the ZCA-whitened row, which add up to T²."""

    def __call__(self, raw: Array) -> Array:
        return self.backend.matmul(self.split(raw)[1] * self._inverse_std, self._components) ** 2


class QContributions(_Contributions):
    """The squares of the residual, which add up to Q."""

    def __call__(self, raw: Array) -> Array:
        residual = self.residual(*self.split(dense(raw)))
        return 0 * abs(residual) if self._complete else residual**2
