"""Sample, normalise and compare PyMC models known only up to their normalising constant."""

from importlib.metadata import version as _version

from pymc_z.errors import PymcZError, ReliabilityWarning
from pymc_z.evidence.methods import ais, bridge, estimate_z, exact, importance
from pymc_z.models.energy import Energy
from pymc_z.results.comparison import bayes_factor, compare
from pymc_z.results.evidence import Evidence, load
from pymc_z.results.plots import plot_annealing, plot_compare
from pymc_z.sampling.many_chains import sample_chains
from pymc_z.sampling.steps import MALA, ULA

__version__ = _version("pymc_z")

__all__ = [
    "MALA",
    "ULA",
    "Energy",
    "Evidence",
    "PymcZError",
    "ReliabilityWarning",
    "ais",
    "bayes_factor",
    "bridge",
    "compare",
    "estimate_z",
    "exact",
    "importance",
    "load",
    "plot_annealing",
    "plot_compare",
    "sample_chains",
]
