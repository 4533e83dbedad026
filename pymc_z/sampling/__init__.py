"""Langevin and Hamiltonian samplers."""
