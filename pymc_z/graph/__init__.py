"""The bridge from a PyMC model to batched functions: the only code that reads PyMC's graphs."""
