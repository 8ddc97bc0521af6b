"""The matrix as solvers see it: weighted, filled, centred and scaled, block by block."""
