"""The evidence of each row."""
