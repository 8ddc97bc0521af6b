"""What the figures are given: a fit, its components, and rows too many to hold."""

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

from gpupca._types import Array
from gpupca.model import Model
from gpupca.sources.base import ROWS, Blocking, Source
from gpupca.sources.shards import Shards
from gpupca.sources.spill import Spool

_BLOCKS = Blocking(ROWS, 2**17)


def model_of(pca: Any) -> Model:
    model = pca if isinstance(pca, Model) else pca.model_ if hasattr(type(pca), "model_") else None
    if not isinstance(model, Model):
        kind = f"{type(pca).__module__}.{type(pca).__name__}"
        raise TypeError(f"The first argument must be a fitted gpupca.PCA or IncrementalPCA, not a {kind}.")
    if not model.n_components:
        raise ValueError("The model has no components to draw. Fit it with n_components of 1 or more.")
    return model


def index_of(model: Model, component: Any) -> int:
    if not (isinstance(component, Integral) and 1 <= int(component) <= model.n_components):
        raise ValueError(
            f"There is no component {component!r}: they are numbered from 1, and the model has {model.n_components}. "
            "Choose among those, or fit more."
        )
    return int(component) - 1


def require_count(name: str, value: Any) -> None:
    if not (isinstance(value, Integral) and int(value) >= 1):
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}.")


def spooled(pieces: Iterable[Array]) -> Source:
    """Rows kept in a temporary file: a figure reads them once for its limits and again to draw them."""
    spool = Spool()
    kept = [spool.keep(piece) for piece in pieces if len(piece)]
    if not kept:
        raise ValueError("X has no rows to draw. If it is an iterator that the fit used up, make it again.")
    return Shards(kept)


def blocks(rows: Source) -> Iterator[tuple[slice, Array]]:
    return ((span, rows.block(ROWS, span)) for span in _BLOCKS.spans(rows.shape[0]))
