"""MATLAB's PCA functions, with its outputs in its order, as named tuples of NumPy arrays."""

from gpupca.matlab.functions import pca, pcacov, pcares, princomp
from gpupca.matlab.patches import newpca

__all__ = ["newpca", "pca", "pcacov", "pcares", "princomp"]
