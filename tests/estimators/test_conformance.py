"""The estimators inside scikit-learn's own machinery."""

import numpy as np
import pytest
import sklearn
from sklearn import decomposition
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks as checks

from gpupca import PCA, IncrementalPCA
from tests.estimators.reference import Reference, close
from tests.truth import known

X, y = load_iris(return_X_y=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [PCA(), PCA(2, whiten=True), PCA(missing="mean"), IncrementalPCA()], ids=repr)
def test_check_estimator(estimator):
    checks.check_estimator(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("estimator", [PCA(), PCA(whiten="zca"), IncrementalPCA()], ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
    ],
)
def test_the_checks_that_scikit_learn_adds_for_its_own(check, estimator):
    getattr(checks, check)(type(estimator).__name__, estimator)


@pytest.mark.parametrize("name", ["PCA", "IncrementalPCA"])
def test_nothing_of_scikit_learns_is_missing(name):
    ours, theirs = (kind(4).fit(X) for kind in (globals()[name], getattr(decomposition, name)))
    assert set(theirs.get_params()) <= set(ours.get_params())
    assert {name for name in dir(theirs) if name[0] != "_"} <= set(dir(ours))
    for attribute in (name for name in vars(theirs) if name.endswith("_")):
        close(getattr(ours, attribute), getattr(theirs, attribute), 1e-9, attribute)
    assert name in ours._repr_html_()


def test_grid_search_over_a_pipeline():
    def search(pca):
        grid = {"pca__n_components": [1, 2, 0.99], "pca__whiten": [False, True]}
        return GridSearchCV(make_pipeline(pca, LogisticRegression(max_iter=500)), grid, cv=3).fit(X, y).cv_results_

    close(search(PCA())["mean_test_score"], search(decomposition.PCA())["mean_test_score"], 1e-12)


def test_grid_search_by_likelihood_finds_the_rank():
    data = known(300, [6, 5, 4], 15) + np.random.default_rng(0).standard_normal((300, 15))
    assert GridSearchCV(PCA(), {"n_components": np.arange(8)}).fit(data).best_params_ == {"n_components": 3}


def test_weights_are_routed_through_a_pipeline():
    weights = np.arange(150) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        pca = PCA(2).set_fit_request(sample_weight=True)
        make_pipeline(pca, LogisticRegression().set_fit_request(sample_weight=False)).fit(X, y, sample_weight=weights)
        IncrementalPCA().set_partial_fit_request(sample_weight=True)
    close(pca.components_, Reference(X, 2, weights).components, 1e-9)
