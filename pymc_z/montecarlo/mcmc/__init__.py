"""Markov chain moves, and their tuning."""
