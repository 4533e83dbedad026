"""The driver, with an estimator and a check that it has never heard of."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from test_conformance import SMALL, assert_right, built
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z.diagnostics import checks
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.evidence.ais import OnIntegrand
from pymc_z.evidence.driver import Effort, Estimator, Plan, drive
from pymc_z.evidence.exploration import explore
from pymc_z.evidence.job import job_for
from pymc_z.montecarlo.importance import Importance
from pymc_z.montecarlo.missed_mass import missed_share
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_moments
from pymc_z.runtime.batched import NO_ALARMS


class StudentImportance(OnIntegrand):
    method, remedy = "student", "Use pz.ais."

    def plan(self, effort):
        reference = Mixture([fit_moments(self.found.x, np.ones(len(self.found.x)), 3.0)])
        return Plan(Importance(self.integrand.target.density, reference), self.integrand.target.dim, 8192)

    def missed_share(self, run):
        return missed_share(run.sampler, self.found, run.log_weights, self.rng)


def student(model, **options):
    with job_for(model, method="student", **options) as job:
        estimator = StudentImportance(job.integrand, explore(job.integrand, job.rng), job.rng)
        return job.finished_or_not(lambda: drive(estimator, job.remaining_effort()))


@pytest.mark.parametrize("recipe", SMALL)
def test_a_new_estimator_needs_a_plan_and_a_measure_of_missed_mass(recipe):
    model, truth = built(recipe)
    evidence = student(model, random_seed=1, progressbar=False)
    assert_right(evidence, truth)
    assert evidence.method == "student"
    assert evidence.se == pytest.approx(math.hypot(*evidence.se_parts.values()))


def test_a_new_check_adds_a_problem_and_a_part_of_the_error(monkeypatch):
    def check_size(run):
        problem = pz.Problem("small_run", "The run is small.", run.remedy, run.log_weights.size, 10**9)
        return checks.Finding([problem], SeParts(size=0.25))

    monkeypatch.setattr(checks, "CHECKS", [*checks.CHECKS, check_size])
    with flagged("small_run"):
        evidence = student(built(SMALL[0])[0], random_seed=1, progressbar=False)
    assert evidence.se > evidence.se_parts["size"] == 0.25


@dataclass(frozen=True)
class Lognormal:
    """Weights of mean ``z``."""

    sigma: float
    z: float = 1.0
    evaluations, cost, batch, alarms = 10, 1.0, 64, NO_ALARMS

    def forward(self, count, rng):
        return np.zeros((count, 1)), rng.normal(math.log(self.z) - self.sigma**2 / 2, self.sigma, count)


class Scripted(Estimator):
    """Takes each of its samplers in turn, for as long as the driver asks."""

    method, remedy = "scripted", "Try again."

    def __init__(self, *samplers, missed=(), spent=0):
        self.samplers, self.missed, self.spent = list(samplers), list(missed), spent
        self.rng, self.budgets = np.random.default_rng(0), []

    def plan(self, effort):
        self.budgets.append(effort.max_evaluations)
        return Plan(self.samplers.pop(0), 1, 2048, self.spent) if self.samplers else None

    def missed_share(self, run):
        return self.missed.pop(0) if self.missed else 0.0

    def refine(self, run, estimate, effort):
        return self.plan(effort)


def test_a_run_grows_until_it_meets_its_target():
    estimate = drive(Scripted(Lognormal(0.8)), Effort(0.005, 10**8))
    needed = math.expm1(0.8**2) / 0.005**2
    assert not estimate.problems
    assert 0.9 * needed < estimate.log_weights.size < 1.5 * needed
    assert abs(estimate.log_z) < 4 * estimate.se <= 4 * 0.005


def test_planning_and_running_share_one_budget():
    estimator = Scripted(Lognormal(0.8), spent=20_000)
    estimate = drive(estimator, Effort(0.005, 70_000))
    assert (estimate.log_weights.size, estimator.budgets) == (5000, [70_000, 0])
    assert codes(estimate) == {"imprecise"}


def test_only_a_doubtful_run_is_refined():
    sound, doubtful = (Scripted(Lognormal(0.5), Lognormal(0.1), missed=missed) for missed in ([], [0.012]))
    assert drive(sound, Effort(0.02, 10**8)).se > 0.01 > drive(doubtful, Effort(0.02, 10**8)).se
    assert (len(sound.samplers), len(doubtful.samplers)) == (1, 0)


def test_a_refined_run_must_agree_with_the_one_that_it_replaces():
    estimator = Scripted(Lognormal(0.5), Lognormal(0.1, z=0.5), missed=[0.012])
    (problem,) = drive(estimator, Effort(0.02, 10**8)).problems
    assert problem.code == "disagreement"
    assert problem.value == pytest.approx(math.log(2), abs=4 * 0.012)
