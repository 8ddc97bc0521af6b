"""The scikit-learn estimators."""

from gpupca.estimators.pca import PCA, IncrementalPCA, load

__all__ = ["PCA", "IncrementalPCA", "load"]
