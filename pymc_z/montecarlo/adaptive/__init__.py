"""Adaptive importance sampling of a density that is dear, and has few dimensions and no gradient."""
