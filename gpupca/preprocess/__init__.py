"""From stored blocks to the matrix whose singular vectors are the principal components."""
