"""Algorithms on plain arrays of particles. Nothing here knows of PyMC."""
