"""The numbers that decide whether a fit is reliable, with their reasons."""

from pymc_z.diagnostics.thresholds import *  # noqa: F403

# A fit's convergence and errors
NEWTON_STEP = {"scipy": 0.3, "adam": 2.0}  # standard errors still to go; the step itself is added to them
FLAT_CURVATURE = 1e-6  # share of the largest; differenced gradients resolve no less
STALL_ERRORS = 3  # of a fall in loss on fresh rows, past which it is no luck of the sample
FEWEST_BEARING_ROWS = 5  # on fewer, the sandwich's meat is mostly noise
FEWEST_DISCRETE_ROWS = 30  # on fewer, the gradient's spread is simulated, which needs shared parameters
FEWEST_CALIBRATING_ROWS = 10  # a generalised posterior's width is a variance over them
RIVAL_MINIMUM = 2, 0.01  # Vuong's z within which two minima tie; the χ² level at which their densities differ

# A fit's Z and noise
FIT_QUADRATURE_GAP = 1e-4  # in one row's log Z; a smooth energy's grid does far better
CUT_OFF_GAP = 0.05  # in the log-likelihood of all the rows, which no comparison would feel
NEAR_THE_CUT_OFF = 0.75  # share of it; that is three times the largest count seen
ROW_LOG_Z_VARIANCE = 0.05  # past this, half the variance no longer measures the log's bias
CHAIN_MEMORY = 0.1  # correlation with their start, within which chains count as fresh draws
ESCAPED_CHAINS = 0.002  # share in each round; a heavy tail with a finite Z loses fewer
SMALLEST_STEP = 1e-9  # of the data's spread; only constant rejection drives a step so low
LEAST_CONFUSION = 0.02, 10  # share and number of rows that pass for noise, as NCE learns only from those

# A fitted density
WALL = 10.0, 20.0  # rises in energy on either side of a bisected step, between which no slope leaps
MISPLACED_MASS = 0.15  # share; a smaller one may come from the fit's own sampling error
MODE_BARRIER = 1.0  # dip in log density that parts two modes; rows are still plenty in a shallower one

# Denoising
PULL_ERRORS = 4.0  # of a mean square over its bound, which the true sigma can reach
OVERSHOOTING_ROWS = 0.1  # share of the fitted rows; fewer may lie on an overfitted wrinkle
RARE_NOISE = 1e-3  # chance of noise as long as a step, below which the step's curvature is checked
WORST_CURVATURE = 2.0  # σ² ∇²E past which a step ends further from the peak than it began
