"""Whether a matrix can give what the options ask of it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpupca.backends.base import Array
from gpupca.engine.options import Options
from gpupca.model.output import require_room
from gpupca.solvers.spectrum import Wanted
from gpupca.sources.dtypes import is_narrow
from gpupca.views.moments import Recipe


@dataclass(frozen=True)
class Size:
    rows: int  # that have any weight
    count: float  # the total weight
    features: int
    evenness: float = 1.0  # of those rows' weights: the square of their mean over the mean of their squares

    @classmethod
    def of(cls, shape: tuple[int, int], weights: Array | None) -> "Size":
        if weights is None:
            return cls(shape[0], shape[0], shape[1])
        rows, count = int(np.count_nonzero(weights)), float(weights.sum())
        if not count:
            return cls(rows, count, shape[1])
        squares = float(np.einsum("i,,i,->", weights, 1 / count, weights, 1 / count))  # with no copy, and no overflow
        return cls(rows, count, shape[1], 1 / (rows * squares))


class Request(NamedTuple):
    recipe: Recipe
    wanted: Wanted  # of the solver, which is spared the components that must be null
    components: int | None  # in the model; None where the data decides
    rank: int  # the most that can be live
    size: Size


def recipe_for(options: Options, dtype: np.dtype[Any], features: int) -> Recipe:
    if not isinstance(options.scale, bool) and len(options.scale) != features:
        raise ValueError(
            f"scale has {len(options.scale)} divisors, but the input has {features} features. Give one each."
        )
    return Recipe(dtype, options.center, options.scale)


def request_for(options: Options, dtype: np.dtype[Any], size: Size, weighted: bool = False) -> Request:
    samples = int(size.count * (1 + 1e-12))
    if samples < 2 and weighted:
        raise ValueError(
            f"sample_weight adds up to {size.count:.6g}, but weights count rows, and a variance needs 2. They must not "
            "be all zero; rescale them to add up to the number of rows: w * len(w) / w.sum()."
        )
    if samples < 2:
        rows = "complete sample(s)" if options.missing == "drop" else "sample(s)"
        raise ValueError(
            f"The input has {samples} {rows} (n_samples={samples}), but a variance needs at least 2. "
            "Samples are rows: add some, or transpose the input."
        )
    most, asked = min(samples, size.features), options.n_components
    rank = max(min(size.rows - options.center, size.features), 1)
    if asked == "mle" and samples < size.features:
        raise ValueError("n_components='mle' is only supported if n_samples >= n_features. Give a count or a fraction.")
    components = None if options.share else most if asked is None or asked == "mle" else int(asked)
    if components is not None and components > most:
        raise ValueError(
            f"n_components={asked} must be between 1 and min(n_samples, n_features)={most}: the input has "
            f"n_samples={samples} and n_features={size.features}. Ask for {most} or fewer."
        )
    require_room((components or 1, size.features), 4 if is_narrow(dtype) else 8, "Ask for fewer components.")
    wanted = Wanted(min(components or rank, rank), options.share, options.tolerance(dtype))
    return Request(recipe_for(options, dtype, size.features), wanted, components, rank, size)
