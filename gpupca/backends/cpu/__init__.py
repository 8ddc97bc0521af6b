"""NumPy on threads."""

from gpupca.backends.cpu.backend import CPU, Cpu

__all__ = ["CPU", "Cpu"]
