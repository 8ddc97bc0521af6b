"""scikit-learn's own tests of PCA and IncrementalPCA, run from its installed package on our classes."""

from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import sklearn.decomposition

import gpupca

# Each must fail, so that the list cannot outlive its reasons. A key is a test, or the start of some of its cases.
DIFFERENT = {
    "test_pca_svd_solver_auto": "internals: the private name of the solver",
    "test_i_incremental_pca_partial_fit_float_division": "internals: it assigns to n_samples_seen_",
    "test_pca_validation": "wording, and the limits of ARPACK and of randomized SVD",
    "test_i_incremental_pca_validation": "wording, and a first batch that must have k rows",
    "test_sparse_pca_solver_error": "limitation: every solver here takes sparse input",
    "test_i_incremental_pca_sparse": "limitation: partial_fit here takes sparse input",
    "test_n_components_mle_error": 'limitation: every solver here takes "mle"',
    "test_n_components_none[data0-arpack": "limitation: ARPACK cannot find the last component",
    "test_n_components_none[data1-arpack": "limitation: ARPACK cannot find the last component",
    "test_pca_n_components_mostly_explained_variance_ratio": "a fraction that is met exactly is enough",
    "test_pca_score": "whitening does not change the likelihood",
}


def upstream_tests(module, prefix):
    with mock.patch.multiple(sklearn.decomposition, PCA=gpupca.PCA, IncrementalPCA=gpupca.IncrementalPCA):
        names = vars(import_module(f"sklearn.decomposition.tests.{module}"))
    assert names["PCA"] is gpupca.PCA
    return {prefix + name.removeprefix("test_"): test for name, test in names.items() if name.startswith("test_")}


globals().update(upstream_tests("test_pca", "test_"), **upstream_tests("test_incremental_pca", "test_i_"))


@pytest.fixture
def global_random_seed():
    return 42


@pytest.fixture(params=[np.float32, np.float64])
def global_dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def known_differences(request):
    for start, reason in DIFFERENT.items():
        if start == request.node.originalname or ("[" in start and request.node.name.startswith(start)):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
