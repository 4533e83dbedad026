"""Fitting energies whose units are discrete."""
