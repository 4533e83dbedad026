"""Bambi models. Bambi is optional, and is imported only once one of its objects has been passed."""
