"""Energy models, written in PyMC syntax."""
