"""Annealing for many small integrals at once."""
