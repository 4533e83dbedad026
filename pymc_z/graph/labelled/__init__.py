"""Models and graphs written with `pymc.dims`, as ordinary ones whose axes are in the order of their dims."""
