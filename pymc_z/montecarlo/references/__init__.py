"""Normalised distributions to anneal from, and their fits."""
