"""Draw a field from its Laplace approximation, with a weight whose mean is the true integral over it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from pymc_z.montecarlo.laplace.conditional import Conditional, Laplace, Normal
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.random import fill_normal, streams

_LEAPFROG_STEP = 0.45  # of a turn of 2π
_PERSISTENCE = 0.9
_MOST_STEPS, _MOST_NODES = 512, 512
_FITTING_DRAWS, _FITTING_ROUNDS = 256, 3


class Correction(Protocol):
    @property
    def evaluations(self) -> int: ...

    @property
    def how(self) -> str: ...

    def __call__(
        self, conditional: Conditional, normal: Normal, count: int, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Fields, (dim, count), and their log weights."""


def _inputs(normal: Normal, count: int) -> Floats:
    return normal.inputs if normal.inputs.shape[1] == count else np.repeat(normal.inputs, count, axis=1)


@dataclass(frozen=True, eq=False)
class Annealed:
    """From z ~ Normal(``shift``, ``spread``²), where z is the field as the approximation standardises it.

    Each of the ``steps`` is a leapfrog step that is exact for the normal, with a share of fresh momentum and
    no rejection. Such steps keep volume, so the weight need only count the kinetic energy that they make
    (Geffner and Domke, 2021). With none, this is importance sampling.
    """

    shift: Floats
    spread: Floats
    steps: int = 0

    @property
    def evaluations(self) -> int:
        return self.steps + 1

    @property
    def how(self) -> str:
        return f"{self.steps} steps of annealing" if self.steps else "importance weights"

    def __call__(
        self, conditional: Conditional, normal: Normal, count: int, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        inputs, random = _inputs(normal, count), streams(rng)

        def noise() -> Floats:
            fill_normal(random, flat := np.empty(conditional.dim * count))
            return flat.reshape(-1, count)

        def field_at(z: Floats) -> Floats:
            return normal.mode + normal.factor.colour(self.shift + self.spread * z)

        def energy(v: Floats) -> Floats:
            return np.einsum("ij,ij->j", v, v) / 2

        z = noise()
        log_weights = energy(z) + normal.log_volume + np.log(self.spread * math.sqrt(2 * math.pi)).sum()
        momentum, cos, sin = (
            noise() if self.steps else z,
            math.cos(_LEAPFROG_STEP / 2),
            math.sin(_LEAPFROG_STEP / 2),
        )
        for t in range(self.steps):
            log_weights += energy(momentum)
            z, momentum = cos * z + sin * momentum, cos * momentum - sin * z
            pull = self.spread * normal.factor.whiten(conditional.at(inputs, field_at(z)).slopes) + z
            momentum += _LEAPFROG_STEP * (t + 0.5) / self.steps * pull
            z, momentum = cos * z + sin * momentum, cos * momentum - sin * z
            log_weights -= energy(momentum)
            momentum = _PERSISTENCE * momentum + math.sqrt(1 - _PERSISTENCE**2) * noise()
        field = field_at(z)
        return field, log_weights + conditional.at(inputs, field).total


def plain(dim: int) -> Annealed:
    """Importance sampling from the approximation as it is."""
    return Annealed(np.zeros((dim, 1)), np.ones((dim, 1)))


@dataclass(frozen=True, eq=False)
class ByGroup:
    """Each group's integral by its own randomly shifted lattice, which is unbiased and all but exact.

    ``nodes``, (points, dim), lie in the unit cube, and stand for a logistic distribution of this ``width``
    in z. They and ``groups`` are in the layout's order. One node of each group is drawn, by its weight.
    """

    groups: Integers
    nodes: Floats
    width: float

    @property
    def evaluations(self) -> int:
        return len(self.nodes)

    @property
    def how(self) -> str:
        return f"{len(self.nodes)} weighted points for each group"

    def __call__(
        self, conditional: Conditional, normal: Normal, count: int, rng: np.random.Generator | None
    ) -> tuple[Floats, Floats]:
        """With no ``rng`` it is a fixed rule, and gives the modes."""
        inputs, size, sizes = _inputs(normal, count), len(normal.heights.parts), np.bincount(self.groups)
        together = np.argsort(self.groups, kind="stable")
        shifts = (
            rng.random((conditional.dim, count))
            if rng
            else np.full((conditional.dim, count), 0.5 / len(self.nodes))
        )

        def drawn(nodes: Floats) -> tuple[Floats, Floats]:
            """The field, and the slope of each z against its place in the cube."""
            u = nodes + shifts
            u -= u >= 1
            return normal.mode + normal.factor.colour(self.width * np.log(u / (1 - u))), self.width / (
                u - u * u
            )

        weights = np.empty((len(self.nodes), size, count))
        for own, nodes in zip(weights, self.nodes, strict=True):
            field, slopes = drawn(nodes[:, None])
            slopes = slopes[together]
            slopes = slopes if size == len(slopes) else np.multiply.reduceat(slopes, np.cumsum(sizes) - sizes)
            own[:] = np.exp(conditional.at(inputs, field).parts - normal.heights.parts) * slopes
        for before, own in pairwise(totals := weights):
            own += before
        field = normal.mode
        if rng:
            picks = np.minimum((totals < rng.random((size, count)) * totals[-1]).sum(axis=0), len(totals) - 1)
            field = drawn(self.nodes[picks[self.groups], np.arange(conditional.dim)[:, None]])[0]
        return field, normal.heights.total + normal.log_volume + np.log(totals[-1] / len(totals)).sum(axis=0)


def fewest_points(laplace: Laplace) -> int:
    return int(8 * 2 ** (np.bincount(laplace.conditional.groups).max() - 1))


def by_group(laplace: Laplace, points: int, width: float) -> ByGroup:
    groups = laplace.conditional.groups[laplace.layout.order]
    sizes, axes = np.bincount(groups), np.empty_like(groups)
    axes[np.argsort(groups, kind="stable")] = np.arange(groups.size) - np.repeat(
        np.cumsum(sizes) - sizes, sizes
    )
    return ByGroup(groups, _lattice(points, int(sizes.max()))[:, axes], width)


def _lattice(points: int, dim: int) -> Floats:
    """Korobov's, (points, dim), with the generator that keeps its points furthest apart."""

    def lattice(generator: int) -> Floats:
        return np.outer(np.arange(points), [pow(generator, k, points) for k in range(dim)]) % points / points

    def nearest(generator: int) -> float:
        return float(np.min(np.sum((0.5 - np.abs(lattice(generator)[1:] - 0.5)) ** 2, axis=1)))

    return lattice(max((g for g in range(1, points // 2 + 1) if math.gcd(g, points) == 1), key=nearest))


@np.errstate(all="ignore")
def _variational(conditional: Conditional, normal: Normal, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """The mean and the spread of z that raise the ELBO, as skew parts a field's mean from its mode."""
    shift, spread, inputs = (
        np.zeros((conditional.dim, 1)),
        np.ones((conditional.dim, 1)),
        _inputs(normal, _FITTING_DRAWS),
    )
    for _ in range(_FITTING_ROUNDS):
        z = np.tile(rng.standard_normal((conditional.dim, _FITTING_DRAWS // 2)), 2)
        z[:, _FITTING_DRAWS // 2 :] *= -1
        field = normal.mode + normal.factor.colour(shift + spread * z)
        pull = spread * normal.factor.whiten(conditional.at(inputs, field).slopes) + z
        if not np.isfinite(pull).all():
            break
        # By Stein's lemma, the mean curvature is the slope's regression on z.
        stiffness = np.clip(1 - np.mean(pull * z, axis=1, keepdims=True), 0.5, 4)
        shift += spread * np.clip(pull.mean(axis=1, keepdims=True) / stiffness, -1, 1)
        spread /= stiffness**0.25
    return shift, spread


def ever_finer(laplace: Laplace, normal: Normal, rng: np.random.Generator) -> Iterator[list[Correction]]:
    """Corrections at rising cost, each with its rivals. ``normal`` is a typical fit."""
    conditional = laplace.conditional
    if conditional.is_normal:
        yield [plain(conditional.dim)]
    elif conditional.has_groups:
        points = fewest_points(laplace)
        while points <= _MOST_NODES:
            yield [by_group(laplace, points, width) for width in (0.65, 0.9, 1.3)]
            points = points * 3 // 2
    else:
        shift, spread = _variational(conditional, normal, rng)
        yield [plain(conditional.dim), Annealed(shift, spread)]
        for steps in 2 ** np.arange(3, _MOST_STEPS.bit_length()):
            yield [Annealed(shift, spread, int(steps))]
