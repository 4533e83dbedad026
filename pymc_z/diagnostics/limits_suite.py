from pymc_z.diagnostics.thresholds import *  # noqa: F403

# Reading a model
RULED_OUT = 100.0  # a drop in log density that stands in for -inf, as -1e10 often does

# Compiled code against PyTensor's own
DOUBLE_TOLERANCE = 1e-6, 1e-8  # absolute and relative; rounding gives less, and log Z would not feel it
SINGLE_TOLERANCE = 1e-2, 1e-3  # the same for a graph in single precision, which compiled code improves on
UNDETERMINED = 0.01  # a result that rounding alone moves by more is no standard to hold code to
