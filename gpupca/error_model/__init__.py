"""How far rounding can have moved the eigenpairs of a computed scatter matrix."""
