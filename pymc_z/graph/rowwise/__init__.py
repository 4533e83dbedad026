"""A model of independent rows, as the density of one."""
