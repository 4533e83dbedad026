"""Estimates that use a model's structure, which `estimate_z` tries first on all but small models."""
