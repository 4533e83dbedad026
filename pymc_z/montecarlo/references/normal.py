"""Normal approximations: independent normal blocks of a vector, and the normal of highest ELBO."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pymc_z.montecarlo.mode_search.search import ModeSearch
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_moments
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.limits import LimitReached

_NORMAL_DOF = 1e6  # a Student-t that no sample can tell from a normal, with its own exact density
_DRAWS = 2048
_MOST_CORRELATED = 256
_MOST_PEAKS = 4
_MOST_STEPS, _SHORTEST_STEP, _WORTHWHILE_GAIN = 40, 1 / 32, 1e-4


@dataclass(frozen=True, eq=False)
class NormalBlock:
    """The elements ``places`` of a vector. ``factor`` holds standard deviations, or a Cholesky factor."""

    places: Integers
    mean: Floats
    factor: Floats

    @property
    def spread(self) -> Floats:
        return self.factor if self.factor.ndim == 1 else np.linalg.norm(self.factor, axis=1)

    @property
    def log_peak(self) -> float:
        diagonal = self.factor if self.factor.ndim == 1 else np.diag(self.factor)
        return -float(np.log(diagonal).sum()) - self.mean.size * math.log(2 * math.pi) / 2


@dataclass(frozen=True, eq=False)
class BlockNormal:
    """Independent blocks that between them cover a vector."""

    blocks: list[NormalBlock]

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        x = np.empty((count, sum(block.mean.size for block in self.blocks)))
        for block in self.blocks:
            z = rng.standard_normal((count, block.mean.size))
            offsets = z * block.factor if block.factor.ndim == 1 else z @ block.factor.T
            x[:, block.places] = block.mean + offsets
        return x


def best_normal(density: Batched, found: ModeSearch, rng: np.random.Generator) -> Mixture:
    """Climb the ELBO from the search's moments and from its heaviest modes, and keep the highest end.

    Moments alone would straddle several modes, and spill over the steep side of a skewed one.
    """
    heaviest = np.argsort(-found.modes.log_masses)[:_MOST_PEAKS]
    starts = [fit_moments(found.x, np.ones(len(found.x)), _NORMAL_DOF)]
    starts += [replace(found.modes.peaks[k], weight=1.0, dof=_NORMAL_DOF) for k in heaviest]
    z = rng.standard_normal((_DRAWS // 2, density.inputs))
    z = np.concatenate([z, -z])
    # With exact moments, these draws give the exact optimum for a normal density.
    if density.inputs <= _MOST_CORRELATED:
        z = np.linalg.solve(np.linalg.cholesky(z.T @ z / len(z)), z.T).T
    else:
        z /= z.std(axis=0)
    return Mixture([max((_climbed(density, start, z) for start in starts), key=lambda end: end[0])[1]])


@np.errstate(all="ignore")
def _climbed(density: Batched, normal: Component, z: Floats) -> tuple[float, Component]:
    """The ELBO over the fixed draws ``z``, but for a constant, and the normal that has it."""

    def judged(candidate: Component) -> tuple[float, Floats]:
        log_p, gradient = density(candidate.colour(z))
        height = float(log_p.mean()) + candidate.log_volume
        return height if height < np.inf else -np.inf, gradient

    height, length = -np.inf, 1.0
    with suppress(LimitReached):  # any normal gives a bound
        height, gradient = judged(normal)
        for _ in range(_MOST_STEPS):
            if length < _SHORTEST_STEP or not np.abs(gradient).max() < 1e100:
                break
            candidate = _stepped(normal, z, gradient, length)
            new_height, new_gradient = judged(candidate)
            if not new_height > height:
                length /= 2
                continue
            gain, normal, height, gradient = new_height - height, candidate, new_height, new_gradient
            if gain < _WORTHWHILE_GAIN:
                break
    return height, normal


def _stepped(normal: Component, z: Floats, gradient: Floats, length: float) -> Component:
    """A natural-gradient step. By Stein's lemma, the mean Hessian is the slope's regression on ``z``."""

    def precision(curvature: Floats) -> Floats:
        return np.maximum(1 - length + length * curvature, 1 / (1 + 3 * length))

    slopes = normal.whiten_slope(gradient)
    pull = length * slopes.mean(axis=0)
    if z.shape[1] > _MOST_CORRELATED:  # the correlations stay as they are
        stiffness = precision(-np.mean(gradient * (normal.colour(z) - normal.centre), axis=0))
        normal = replace(normal, scale=normal.scale / np.sqrt(stiffness))
        return replace(normal, centre=normal.colour(length * normal.whiten_slope(gradient.mean(axis=0))))
    curvatures, axes = np.linalg.eigh(-(z.T @ slopes + slopes.T @ z) / (2 * len(z)))
    roots = axes / np.sqrt(precision(curvatures))
    factor = replace(normal, centre=np.zeros_like(normal.centre)).colour(roots.T)
    scale = np.linalg.norm(factor, axis=0)
    _, stretch, basis = np.linalg.svd(factor / scale)
    centre = normal.colour(roots @ (pull @ roots))
    return replace(normal, centre=centre, scale=scale, stretch=stretch, basis=basis)
