import numpy as np
import pytest
import scipy.sparse as sp

from gpupca import PCA, BadValue
from tests.truth import known

X = known(400, [3, 2, 1], 90)


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
@pytest.mark.parametrize("solver", ["auto", "covariance_eigh", "gram", "full", "krylov"])
@pytest.mark.parametrize("form", [np.float32, np.asarray, sp.csc_array, lambda X: iter(np.array_split(X, 9))])
def test_a_bad_value_is_named_with_its_place(device, value, name, solver, form):
    bad = X.copy()
    bad[[333, 390], [71, 2]] = value
    with pytest.raises(BadValue, match=f"{name} at row 333, column 71"):
        PCA(2, svd_solver=solver, device=device).fit(form(bad))


@pytest.mark.parametrize("form", [np.float32, sp.csr_array, lambda X: iter(np.array_split(X, 9))])
@pytest.mark.parametrize(
    ("value", "missing"), [(np.nan, "raise"), (np.inf, "raise"), (np.inf, "drop"), (np.inf, "mean")]
)
def test_a_bad_value_in_new_rows(device, form, value, missing):
    bad = X.copy()
    bad[333, 71] = value
    with pytest.raises(BadValue, match="row 333, column 71"):
        PCA(2, missing=missing, device=device).fit(X).transform(form(bad))
    with pytest.raises(BadValue, match="row 333, column 71"):
        PCA(2, missing=missing, device=device).fit(form(bad))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X[:1], "1 sample"),
        (X[:0], "0 sample"),
        (iter([]), "0 sample"),
        (X[:, :0], "0 feature"),
        (X[0], "1D array"),
        (X[None], "BatchedPCA"),
        (X + 1j, "Complex"),
        (sp.csr_array(X + 1j), "Complex"),
        ([[1, 2], [3, 4], [5]], "row 2 has 1 values"),
        (np.array([[1, 2], [3, "x"]], object), "row 1, column 1"),
        ([["a", "b"], ["c", "d"]], "not numbers"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 3), "NaN at row 1, column 0"),
        ([X, X[:, :5]], "5 columns"),
    ],
)
def test_nothing_to_fit(data, message):
    with pytest.raises(ValueError, match=message):
        PCA().fit(data)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_components": 91}, "90 or fewer"),
        ({"n_components": -1}, "n_components must be"),
        ({"n_components": 1.5}, "n_components must be"),
        ({"n_components": True}, "n_components must be"),
        ({"svd_solver": "lobpcg"}, "svd_solver must be"),
        ({"memory": "lots"}, "memory must be"),
        ({"device": "tpu"}, "device must be"),
        ({"tol": -1}, "tol must be"),
        ({"scale": [1, 2]}, "2 divisors"),
        ({"scale": [1, 0]}, r"scale\[1\]"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        PCA(**parameters).fit(X)


def test_a_wrong_width():
    pca = PCA(2).fit(X)
    with pytest.raises(ValueError, match="has 89 features, but PCA is expecting 90"):
        pca.transform(X[:, 1:])
    with pytest.raises(ValueError, match="has 3 features, but PCA is expecting 2"):
        pca.inverse_transform(X[:, :3])
