"""PCA and whitening of image patches."""

from typing import Any, NamedTuple

import numpy as np

from gpupca._types import F64, Array, result_dtype
from gpupca.fit.run import fit
from gpupca.inputs.opening import open_source
from gpupca.matlab.decomposition import on_host
from gpupca.model import conventions
from gpupca.model.output import require_square, typed, typed_matrix
from gpupca.options import Options
from gpupca.transform.run import transform


class Newpca(NamedTuple):
    Y: Array  # (d, n), E.T @ X once each sample's mean is removed
    V: Array  # (d, d), the whitening matrix, with a row of zeros for each null component
    E: Array  # (d, d), eigenvectors as columns
    D: Array  # (d, d), eigenvalues on the diagonal, falling


def newpca(X: Any, *, device: str = "auto", memory: int | str | None = None) -> Newpca:
    """Samples are the columns of X, (d, n). Each loses its own mean, and the features are not centred."""
    source = open_source(X)
    d, n = source.shape
    if min(d, n) < 2:
        raise ValueError(f"X has shape {d, n}, but each column is a sample: give 2 or more, of 2 values or more.")
    require_square(d, 6, "Samples are the columns of X: should it be X.T?")
    stored = on_host(source)
    patches = np.empty_like(stored, result_dtype(source.dtype))
    means = stored.mean(axis=0, dtype=F64)
    np.subtract(stored, means, out=patches, casting="same_kind")
    if abs(means).max() > 100 * abs(patches[0]).mean():  # A large mean leaves its rounding behind.
        patches -= patches.mean(axis=0)
    # The last component is known to be null, so no arithmetic is spent on finding that out.
    options = Options(min(d - 1, n), center=False, device=device, memory=memory)
    model = fit(patches.T, options)
    rest = conventions.null_axes(np, model.components, d - model.n_components)
    axes = np.vstack([model.components, rest * conventions.signs(np, rest)])
    variances, gain = (np.pad(values, (0, len(rest))) for values in (model.variances, model.whitening_scale))
    scores = np.zeros((n, d), model.dtype)
    transform(model, patches.T, options, scores[:, : model.n_components])
    V, E = (typed_matrix(matrix, model.dtype, model.tol) for matrix in (gain[:, None] * axes, axes.T))
    return Newpca(scores.T, V, E, np.diag(typed(variances, model.dtype, model.tol)))
