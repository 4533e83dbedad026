"""The moves again, in JAX. All that chooses their settings, or judges their results, is shared."""
