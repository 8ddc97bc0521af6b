"""Pickles are plain data, and old ones still load. All hold PCA(2) of the Hald table, or of its first eight rows."""

import pickle
import pickletools
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from gpupca import PCA, BatchedPCA, IncrementalPCA
from gpupca.datasets import hald

FOLDERS = sorted((Path(__file__).parents[1] / "models").glob("pickles-*"))
VARIANCES = [517.7969, 67.4964]
BATCH = np.stack([hald(), 2 * hald()[::-1]])


def in_pairs(pca, convert=np.asarray, repeats=1):
    """The first eight rows, two at a time. Repeats share the weight of one row, and so only take up room."""
    for pair in np.split(np.tile(hald()[:8], (repeats, 1)), 4 * repeats):
        pca.partial_fit(convert(pair), sample_weight=None if repeats == 1 else np.full(2, 1 / repeats))
    return pca


def spooled(convert):
    pca = in_pairs(PCA(2, missing="mean", memory="20KB"), convert, repeats=40)
    assert pca._fitted.rows.spool is not None
    return pca


UNDER_WAY = {
    "summary": lambda: in_pairs(PCA(2)),
    "summary-float32": lambda: in_pairs(PCA(2), np.float32),
    "incremental": lambda: IncrementalPCA(2).fit(hald()[:8]),
    "rows": lambda: in_pairs(PCA(2, missing="mean")),
    "sparse-rows": lambda: in_pairs(PCA(2, missing="mean"), sparse.csr_array),
    "spooled-rows": lambda: spooled(np.asarray),
    "spooled-sparse-rows": lambda: spooled(sparse.csr_array),
}
ESTIMATORS = UNDER_WAY | {"fitted": lambda: PCA(2).fit(hald()), "batch": lambda: BatchedPCA(2).fit(BATCH)}


@pytest.fixture(params=[*FOLDERS, None], ids=lambda folder: folder.name if folder else "present")
def released(request):
    """Loads a release's pickle of that name, or one that is made now."""

    def load(name):
        if request.param is None:
            return pickle.loads(pickle.dumps(ESTIMATORS[name]()))
        return pickle.loads((request.param / f"{name}.pkl").read_bytes())

    return load


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_pickle_names_no_private_module(name):
    estimator = ESTIMATORS[name]()
    if name in ("fitted", "incremental", "batch"):
        assert estimator.report_ and estimator.components_.size  # Cached attributes must stay out too.
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(estimator)) if isinstance(text, str)]
    assert {module for text in texts for module in re.findall(r"gpupca[\w.]*", text)} == {"gpupca"}


def test_a_fitted_estimator(released):
    pca = released("fitted")
    assert_allclose(pca.explained_variance_, VARIANCES, rtol=1e-6)
    assert_allclose(pca.transform(hald()).var(axis=0, ddof=1), VARIANCES, rtol=1e-6)


@pytest.mark.parametrize("released", FOLDERS[:1], indirect=True)
def test_the_first_release_keeps_its_limit_with_a_warning(released):
    with pytest.warns(UserWarning, match="normal rows"):
        limits = released("fitted").control_limits()
    assert_allclose(limits, PCA(2).fit(hald()).control_limits(corrected=False), rtol=1e-6)


@pytest.mark.parametrize("released", [*FOLDERS[1:], None], indirect=True)
def test_later_releases_keep_their_corrected_limit(released):
    assert_allclose(released("fitted").control_limits(), PCA(2).fit(hald()).control_limits(), rtol=1e-6)


@pytest.mark.parametrize(
    ("released", "name"),
    [(folder, name) for folder in FOLDERS for name in UNDER_WAY if name != "sparse-rows" or folder in FOLDERS[2:]]
    + [(None, name) for name in UNDER_WAY],
    indirect=["released"],
)
def test_a_partial_fit_goes_on(released, name):
    pca = released(name).set_params(memory=None).partial_fit(hald()[8:])
    assert_allclose(pca.explained_variance_, VARIANCES, rtol=1e-6)
    assert_allclose(pca.mean_, hald().mean(axis=0), rtol=1e-6)


@pytest.mark.parametrize("released", [*FOLDERS[:2], None], indirect=True)
def test_a_batch(released):
    scores = released("batch").transform(BATCH)
    assert_allclose(scores.var(axis=1, ddof=1), np.outer([1, 4], VARIANCES), rtol=1e-6)
