"""The thresholds of pooled runs, and of models with Z(θ) in their likelihood."""

from pymc_z.diagnostics.thresholds import *  # noqa: F403

# Pooling
FALSE_SPREAD = 1e-4  # chance that right runs fail the one χ² test of their spread, on which the pool rests

# Z(θ) in the likelihood. Its errors are in the log-likelihood of all the rows.
NODES_ERROR = 0.05  # what other nodes change, at the outermost draws; a draw's weight is then off by 5%
PHASE_GAP = 0.1  # a missed phase of one row, as if every row had it; looser, as it is a worst case
PHASE_ERROR = 0.3  # of a phase's mass; past it, the weights that correct the draws are largely noise
LEFT_BY_A_PHASE = 0.1  # effective share of the draws; with less, the chains explored the wrong region
RATIOS_VARIANCE = 1.0  # past it, the half variance that corrects an exponential's bias is too rough
LOG_LIKELIHOOD_ERROR = 2.0  # half of 4, the least difference in elpd that is usually heeded
INNER_CORRELATION = 0.1  # of simulated with observed data; it widens the posterior by about 5%
UNBOUNDED_DRAWS = 0.01  # share of draws with no finite Z; fewer move the evidence by under 0.01
FAR_FROM_FIT = 3.0  # standard deviations; further, the draws at the fit no longer cover the posterior's
RIVAL_MODE = 5.0  # log mass below the fit's, about 1%; generous, as the loss is only roughly the likelihood
MODES_APART = 3.0  # a valley this deep in log density, or a shallow one over as many standard deviations
