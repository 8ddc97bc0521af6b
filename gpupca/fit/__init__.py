"""Plan a fit, run it, and check its accuracy."""
