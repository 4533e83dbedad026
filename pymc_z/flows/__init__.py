"""Normalising flows, trained on draws, as references and as noise."""
