"""Estimate the parameters of an observed energy, without its Z."""
