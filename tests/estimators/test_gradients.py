"""Gradients reach a tensor that requires them, with the model held fixed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import PCA, BatchedPCA, IncrementalPCA
from tests.truth import known

torch = pytest.importorskip("torch")

X = known(40, [3, 2, 1, 0.5], 4) + 5
OPTIONS = [{}, {"scale": True, "whiten": True}, {"center": False, "whiten": "zca", "missing": "mean"}]
DIAGNOSTICS = ["score_samples", "hotelling_t2", "squared_residual", "t2_contributions", "q_contributions"]


def tracked(values, dtype=torch.float64):
    return torch.tensor(np.asarray(values), dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("method", ["transform", "inverse_transform", *DIAGNOSTICS])
def test_they_match_finite_differences(method, options):
    pca = PCA(2, **options).fit(X)
    rows = tracked(pca.transform(X[:2]) if method == "inverse_transform" else X[:2])
    assert torch.autograd.gradcheck(getattr(pca, method), rows)
    assert torch.autograd.gradgradcheck(getattr(pca, method), rows)


@pytest.mark.parametrize("options", OPTIONS)
def test_a_batch(options):
    batch = X.reshape(2, 20, 4)
    pca = BatchedPCA(2, **options).fit(batch)
    assert torch.autograd.gradcheck(pca.transform, tracked(batch[:, :2]))
    assert torch.autograd.gradcheck(pca.inverse_transform, tracked(pca.transform(batch[:, :2])))
    assert torch.autograd.gradcheck(lambda *members: tuple(pca.transform(members)), (tracked(X[:2]), tracked(X[:3])))


@pytest.mark.parametrize("kind", [PCA, IncrementalPCA, BatchedPCA])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fit_transform(kind, dtype):
    pca, rows = kind(2), tracked(X, dtype)
    pca.fit_transform(rows)[:, 1].sum().backward()
    assert_allclose(rows.grad.float(), np.tile(pca.components_[1], (40, 1)), rtol=torch.finfo(dtype).eps)
    with torch.no_grad():
        assert not pca.transform(rows).requires_grad


@pytest.mark.parametrize("kind", [PCA, BatchedPCA])
def test_out_passes_them_on(kind):
    pca, rows, out = kind(2).fit(X), tracked(X), torch.empty(40, 2, dtype=torch.float64)
    assert pca.transform(rows, out=out) is out
    out[:, 0].sum().backward()
    assert_allclose(rows.grad, np.tile(pca.components_[0], (40, 1)))


@pytest.mark.parametrize(("missing", "reached"), [("mean", [False, True, True, True]), ("drop", [False] * 4)])
def test_a_missing_value_gets_none(missing, reached):
    pca, rows = PCA(2, missing=missing).fit(X), tracked([[np.nan, 1, 2, 3], [1, 2, 3, 4]])
    pca.squared_residual(rows).nansum().backward()
    assert (rows.grad != 0).tolist() == [reached, [True] * 4]
    assert_allclose(pca.score(rows), pca.score(rows.detach().numpy()))
