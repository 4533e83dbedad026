from pymc_z.diagnostics.thresholds import *  # noqa: F403

# The starts of sample_chains
MOST_DIMENSIONS_WEIGHED = 256  # past this, annealing to weigh several modes costs too much to do unasked
