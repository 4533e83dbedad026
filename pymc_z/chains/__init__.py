"""`sample_chains`, which needs the estimators to weigh the modes that its chains start in."""
