"""Laplace approximations of many coordinates given a few, and the weights that correct them."""
