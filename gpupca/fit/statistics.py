"""Sufficient statistics of rows that cannot be read again, from which any PCA of them follows.

Two sets are merged by the pairwise update of Chan, Golub and LeVeque (1979). The scatter matrix is in two parts. Chunks
whose rounding cannot matter to the answer, whatever rows come later, add their products to `scatter`. The others add
their QR factor to `r_factor`, which squares nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpupca._types import F64, Array, DType, HostArray, SolverName
from gpupca.backends import devices
from gpupca.backends.cpu import CPU
from gpupca.backends.protocol import FLOAT64, Backend
from gpupca.error_model.summation import RoundingError, divided
from gpupca.fit.accuracy import check_accuracy, make_model
from gpupca.fit.run import Escalation, Retries
from gpupca.model import Model, Report
from gpupca.options import Options, Problem, SampleSize
from gpupca.preprocess.moments import Moments
from gpupca.preprocess.operator import as_rows
from gpupca.solvers import covariance, qr
from gpupca.solvers.base import Spectrum
from gpupca.sources import tensors


class ErrorBounds(NamedTuple):
    """Of `scatter`. Each chunk counts in `relative`, or else in `absolute` and `inputs`."""

    absolute: float = 0.0  # the spectral norm of the sums' error
    relative: float = 0.0  # the error in any direction, over the variance there
    inputs: float = 0.0  # the error of a singular pair from values that were rounded
    last_eigenvalue: float = 0.0  # a lower bound on the last one wanted, which more rows can only raise

    def merge(self, other: "ErrorBounds") -> "ErrorBounds":
        """The errors of rounded values are independent, so they average over the chunks and do not add."""
        return ErrorBounds(self.absolute + other.absolute, *map(max, self[1:], other[1:]))


@dataclass(frozen=True, eq=False)
class ScatterStatistics:
    """The scatter matrix about the mean is `scatter + r_factor.T @ r_factor`. Those two stay on their device."""

    size: SampleSize
    origin: HostArray  # (d,); the mean is origin + offset, which keeps digits that one float64 would lose
    offset: HostArray
    scatter: Array  # (d, d)
    r_factor: Array  # (at most 2 d, d)
    bounds: ErrorBounds
    dtype: DType  # that holds every chunk
    tol: float  # the largest that any chunk was checked for
    precision: str  # the last chunk's, from which the next starts
    device: str  # likewise

    @property
    def device_id(self) -> int | None:
        return tensors.device_id(self.scatter)

    def on(self, backend: Backend) -> "ScatterStatistics":
        with backend.active():
            return replace(self, scatter=backend.asarray(self.scatter), r_factor=backend.asarray(self.r_factor))

    def to_data(self) -> dict[str, Any]:
        """Plain values and host arrays, for a pickle."""
        return vars(self.on(CPU)) | {"size": tuple(self.size), "bounds": tuple(self.bounds)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "ScatterStatistics":
        records: dict[str, Any] = {"size": SampleSize(*data["size"]), "bounds": ErrorBounds(*data["bounds"])}
        return cls(**data | records)

    def merge(self, other: "ScatterStatistics") -> "ScatterStatistics":
        backend = devices.backend_of(self.device_id)
        other = other.on(backend)
        size = self.size.merge(other.size)
        other_fraction = other.size.n_samples / size.n_samples
        step = (other.origin - self.origin) + (other.offset - self.offset)
        with backend.active():
            # The step between the means may dwarf all else, so it is never squared.
            between = backend.asarray(step[None] * (self.size.n_samples * other_fraction) ** 0.5)
            r_factor = backend.xp.concatenate([self.r_factor, other.r_factor, between])
            return replace(
                other,
                size=size,
                origin=self.origin,
                offset=self.offset + step * other_fraction,
                scatter=self.scatter + other.scatter,
                r_factor=backend.qr_r(r_factor) if len(r_factor) > 2 * size.n_features else r_factor,
                bounds=self.bounds.merge(other.bounds),
                dtype=np.result_type(self.dtype, other.dtype),
                tol=max(self.tol, other.tol),
            )

    def model(self, options: Options, names: Sequence[str] | None) -> Model:
        options = replace(options, tol=self.tol)
        problem = options.problem(self.dtype, self.size, self.size.n_samples != self.size.n_rows)
        d = self.size.n_features
        repays = devices.repays_gpu("fit", d**3 / CPU.speeds.eigh, 8 * d**2)
        retries = Retries("fit", options)
        while True:
            with retries:
                backend = devices.choose(retries.options.device, self.device_id, repays)
                with backend.active(), np.errstate(all="ignore"):
                    return self.on(backend)._solve(backend, problem, options, names)

    def _solve(self, backend: Backend, problem: Problem, options: Options, names: Sequence[str] | None) -> Model:
        squares = backend.to_host(self.scatter.diagonal() + (self.r_factor**2).sum(axis=0))
        n = self.size.n_samples
        moments = Moments(problem.preprocessing, n, self.origin + self.offset, np.zeros_like(squares), squares)
        moments.check_range(F64)

        components = partial(as_rows, backend)
        solvers: list[SolverName] = ["full"] if options.solver == "full" else ["covariance_eigh", "full"]
        escalation = Escalation()
        for solver in solvers:
            with escalation:
                spectrum = (self._solve_svd if solver == "full" else self._solve_eigh)(backend, moments, problem)
                found = check_accuracy(self._with_bounds(spectrum, moments), moments, problem, FLOAT64, components)
                report = Report(solver, self.device, self.precision, 1, found.error, 0.0)
                remainder = (self.origin - moments.shift) + self.offset
                return make_model(found, replace(moments, sums=n * remainder), problem, options, names, report)
        raise escalation.failure("Fit the rows in one call.")

    def _solve_eigh(self, backend: Backend, moments: Moments, problem: Problem) -> Spectrum:
        matrix = moments.finish_scatter(backend, self.scatter + self.r_factor.T @ self.r_factor)
        rounding = RoundingError.of_float64(abs(matrix.diagonal()) ** 0.5)
        return covariance.eigendecompose(backend, matrix, rounding, problem)

    def _solve_svd(self, backend: Backend, moments: Moments, problem: Problem) -> Spectrum:
        """The square root of `scatter` is taken with its columns scaled alike, which keeps the small ones' accuracy."""
        xp = backend.xp
        norms = abs(self.scatter.diagonal()) ** 0.5
        inverse = divided(1.0, norms)
        values, vectors = backend.eigh(self.scatter * inverse * inverse[:, None], len(norms))
        root = xp.sqrt(xp.maximum(values, 0))[:, None] * vectors.T * norms
        r_factor = backend.qr_r(moments.finish_r_factor(backend, xp.concatenate([root, self.r_factor])))
        return qr.singular_pairs(backend, r_factor, problem)

    def _with_bounds(self, spectrum: Spectrum, moments: Moments) -> Spectrum:
        factor = 1 if moments.factor is None else moments.factor.max()
        absolute = self.bounds.absolute * factor**2
        errors = absolute / np.maximum(2 * spectrum.values, absolute**0.5 + 1e-300)
        # These two belong to different chunks, each with only its own part of the variance.
        errors += np.maximum(self.bounds.relative * spectrum.values, self.bounds.inputs * factor)
        return replace(spectrum, errors=spectrum.errors + errors)
