"""The search for all of a density's mass."""
