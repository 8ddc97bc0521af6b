"""Figures of a fitted PCA. Each takes an estimator or a Model, draws on `ax` (a new one by default) and returns it.

Components are numbered from 1, as the figures name them.
"""

from gpupca.plot.components import images, loadings, scree
from gpupca.plot.samples import biplot, q_chart, scores, t2_chart

__all__ = ["biplot", "images", "loadings", "q_chart", "scores", "scree", "t2_chart"]
