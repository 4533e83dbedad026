"""Distributions over finitely many states: Gibbs sweeps, exact sums and annealing, on plain arrays."""
