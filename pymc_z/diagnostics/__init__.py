"""The checks behind ``reliable``, their thresholds, and the `Problem` that each may return."""
