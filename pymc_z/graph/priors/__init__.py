"""What a model's priors are, and whether each has mass 1."""
