"""Integrals and sums in one or two dimensions."""
