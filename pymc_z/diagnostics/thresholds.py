"""Every number that decides whether a result is reliable, with its reason."""

# Weights
FEWEST_EFFECTIVE = 100  # draws or particles; on fewer, the error of the error is over a tenth
HEAVY_TAIL = 0.7  # Pareto k past which the weights' mean converges too slowly to use (Vehtari et al., 2024)
DOUBTFUL_TAIL = 0.5  # Pareto k past which their variance is infinite, so a run is widened or repeated
HARMLESS_WEIGHT = 0.005  # a tail whose largest weight is a smaller share than this is fitted to noise
IMPRECISION = 1.5  # times target_se: a run sized from a pilot can miss its target by less

# Agreement
DISAGREEMENT = (
    5.0  # standard errors; a call makes several comparisons, of errors that are themselves estimates
)
NEGLIGIBLE_GAP = 0.01  # in log Z, which no Bayes factor would feel

# Coverage
MISSED_MASS = 0.015, 0.04  # twice se, held between these: chance gives less, and more is never an error bar

# Mixing
R_HAT = 1.05  # 1.01 would flag short chains that have mixed
DIVERGENCES = 0.0025  # share of draws; traces that missed a funnel's neck have had as few
SHORTEST_CHAIN = 12  # draws: each third of a chain must have the four that an autocorrelation needs

# A trace, as one side of a bridge
FEWEST_OVERLAPPING = 50  # effective draws on each side, as both sides together make FEWEST_EFFECTIVE
LEAST_DISTINCT = 0.4  # share of draws; with more copies, the same ones fit and judge the proposal
MOST_ROUNDED = 0.015  # share of draws on a bound that moves do not explain; the least of MISSED_MASS
FALSE_DRIFT = 1e-5  # chance that a right trace drifts under moves, in any one of its features

# Exact methods
QUADRATURE_ERROR = 0.002  # past this, sampling is as precise and has the more honest error
SERIES_ERROR = 0.01  # looser, as no sampler does better on a heavy-tailed count
VARYING_MASS = 1e-3  # in a prior's log mass across its parents' values; less is the quadrature's own

# Validity
HARMLESS_SHARE = 0.003  # of points that are NaN or cut off by floating point; it moves log Z by as little
MOST_DECADES = 8  # powers of ten that each hold mass, as where Z diverges as a logarithm
THINNEST_RIDGE = 1e-5  # width over length; proper ridges this thin are rarer than endless ones
