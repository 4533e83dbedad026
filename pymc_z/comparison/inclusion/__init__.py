"""`inclusion`: sums over all the models in which each of some terms is free or 0."""
