"""Two-state units coupled in pairs."""
