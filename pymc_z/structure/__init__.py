"""What a model's graph shows of its structure, and the sums and conditional densities that follow from it."""
