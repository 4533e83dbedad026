"""The search for the lowest minimum of a loss that is not convex."""
