"""The leading singular pairs of a centred operator. Every solver has the signature of `base.Solver`."""
