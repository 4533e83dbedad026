"""Bridge sampling from a trace, and the checks on that trace."""
