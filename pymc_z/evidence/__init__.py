"""Estimators of the normalising constant."""
