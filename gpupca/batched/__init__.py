"""One PCA for each matrix of a batch, solved side by side."""

from gpupca.batched.estimator import BatchedPCA, load

__all__ = ["BatchedPCA", "load"]
