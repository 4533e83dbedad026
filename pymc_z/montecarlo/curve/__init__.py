"""Annealing through prior × likelihood^β."""
