from pymc_z.errors import PymcZError, ReliabilityWarning
from pymc_z.models.energy import Energy
from pymc_z.sampling.many_chains import sample_chains
from pymc_z.sampling.steps import MALA, ULA
