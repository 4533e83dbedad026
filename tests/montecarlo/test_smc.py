"""Adaptive tempering, the step-size rule and Adam, on plain arrays."""

import math
from dataclasses import replace

import numpy as np
import pytest

from pymc_z.montecarlo.annealing import Annealer, Target
from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.montecarlo.mcmc.step_size import adapted
from pymc_z.montecarlo.mode_search.ascent import has_a_valley
from pymc_z.montecarlo.optimisers import Adam
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.smc import tempering
from pymc_z.montecarlo.weights import effective_size, resample_rows
from pymc_z.runtime.batched import Callback

SIZE, PRECISION = 4096, 1e4


def exact_stages(**options):
    """From Normal(0, 1) with ℓ = -PRECISION x² / 2, by moves that are independent draws."""
    rng = np.random.default_rng(0)

    def redrawn(particles):
        x = rng.normal(0, (1 + particles.beta * PRECISION) ** -0.5, (SIZE, 1))
        return replace(particles, x=x, log_ratios=-PRECISION * x[:, 0] ** 2 / 2)

    first = redrawn(tempering.Particles(None, None, 0.0, 1.0))
    return list(tempering.adaptive_tempering(first, redrawn, rng, size=SIZE, ess_share=0.5, **options))


@pytest.mark.parametrize("end", [1.0, 30.0])
def test_each_stage_keeps_its_share_of_the_ess_and_the_last_has_z(end):
    stages = exact_stages(end=end)
    assert all(0.5 <= effective_size(log_weights) / SIZE < 0.52 for _, log_weights in stages[:-1])
    assert stages[-1][0].beta == end
    se = math.sqrt(len(stages) / SIZE)
    assert stages[-1][0].log_z == pytest.approx(-math.log1p(end * PRECISION) / 2, abs=4.5 * se)


def test_the_last_stage_allowed_goes_to_the_end():
    assert [particles.beta == 1 for particles, _ in exact_stages(most_stages=2)] == [False, True]


def test_particles_with_no_weight_make_no_stage():
    dead = tempering.Particles(np.zeros((4, 1)), np.full(4, -np.inf), 0.0, 1.0)
    assert not list(tempering.adaptive_tempering(dead, None, np.random.default_rng(0), size=4, ess_share=0.5))


@pytest.mark.parametrize("step", [0.2, 20.0])
def test_moves_keep_the_density_and_find_their_step(step):
    rng, unit = np.random.default_rng(0), Mixture([Component(1.0, 5.0, np.zeros(1), np.ones(1))])
    narrow = Callback(1, 1, lambda x: (-8 * x[:, 0] ** 2, -16 * x))
    target = Target(narrow, Dequantisation(np.zeros(1)))
    annealer = Annealer(target, unit, unit, np.ones(1), np.zeros(0))
    particles = tempering.Particles(rng.normal(0, 0.25, (SIZE, 1)), np.zeros(SIZE), 1.0, step)
    rates = []
    for _ in range(24):
        particles, acceptance = tempering.hamiltonian_moves(annealer, particles, 2, rng)
        rates.append(acceptance)
    print(np.round(rates, 2))
    assert np.mean(rates[8:]) == pytest.approx(target.target_accept, abs=0.1)
    assert np.mean(16 * particles.x**2) == pytest.approx(1, abs=4.5 * math.sqrt(2 / SIZE))


def test_a_step_grows_only_while_too_many_moves_are_accepted():
    np.testing.assert_allclose(adapted(3.0, np.array([0.0, 0.5, 1.0]), 0.5), 3 * np.exp([-1, 0, 1]))


def test_adam_follows_its_recurrence():
    start, scales = np.array([1.0, -2.0, 3.0]), np.array([1.0, 0.5, 2.0])
    adam, z, momentum, energy = Adam(start, scales, 0.75, 1e-3), 0, 0, 0
    for t, gradient in enumerate(np.random.default_rng(0).normal(size=(8, 3)), 1):
        adam.step(gradient, 0.1)
        momentum += 0.1 * (scales * gradient - momentum)
        energy += max(0.25, 1 / t) * ((scales * gradient) ** 2 - energy)
        z -= 0.1 * momentum / (np.sqrt(energy) + 1e-3)
    np.testing.assert_allclose(adam.point, start + scales * z)


def test_a_valley_parts_two_peaks_but_not_a_slope_from_its_peak():
    first, second = np.array([[0.0], [0.0], [-2.0]]), np.array([[2 * np.pi], [3.0], [2.0]])
    assert has_a_valley(lambda x: np.cos(x[:, 0]), first, second, 1.0).tolist() == [True, False, False]


def test_each_row_is_resampled_in_proportion_and_starts_at_its_offset():
    weights = np.array([[0.0, 3, 1, 0], [2, 0, 1, 1]])
    assert resample_rows(weights, np.array([0.1, 0.6]), 4).tolist() == [[1, 1, 1, 2], [6, 7, 4, 4]]
