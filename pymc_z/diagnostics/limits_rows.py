"""The thresholds of rows, of lower bounds and of the rate–distortion curve."""

from pymc_z.diagnostics.thresholds import *  # noqa: F403

# Rows
HEAVIEST_REVERSE = (
    0.1  # a reverse run's weight over its row's total; a particle's may be this at an ESS of 100
)
UNDEFINED_PROBES = 1  # of a row's; among thousands of rows, one point alone can land on a singularity
NEGLIGIBLE_STATE = 20.0  # a discrete state this far below its row's log Z cannot matter, however rough

# The tail of a mean of logarithms: a bound, or a distortion
LARGEST_SHAPE = 0.8  # Pareto k that widens an error; a larger fit is mostly noise, or a problem of its own
NEARLY_INFINITE_MEAN = 0.9  # Pareto k; the mean is infinite from 1
DRAWS_FOR_A_SHAPE = 1000  # with fewer, HEAVY_TAIL cannot be told from DOUBTFUL_TAIL
HARMLESS_PULL = 0.01  # in nats, of the furthest draw on the mean; as NEGLIGIBLE_GAP
LONE_DRAW = 0.85  # share of the variance; one draw that makes more is all that the error rests on
LOG_DENSITY_ROUNDING = 1e-6  # relative; far above that of a sum of many terms in double precision
