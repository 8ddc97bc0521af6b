"""The result of a fit, the rules that every route shares, and the model file."""

from gpupca.model.file import load, save
from gpupca.model.model import Model, Report

__all__ = ["Model", "Report", "load", "save"]
