"""Where the models are too many to list: sum those that were found, and importance-sample the rest.

Each term has two sums, over the models with it and over those without, and one may be 1e-50 of the other. So
each sum has its own greedy search, and its own component in the proposal. A round's draws are independent,
and those that are new estimate without bias all that is not yet listed. They then join the list.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_z.comparison.inclusion.model_space import ModelSpace, Sample, Sums, codes_of
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.limits import of_limit
from pymc_z.diagnostics.problem import Problem
from pymc_z.montecarlo.weights import power_for_size, resample
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Flags, Floats

MOST_MODELS = 2**17
_FIRST_NEW, _MOST_DRAWS_FOR_A_NEW = 512, 16
_FEWEST_ROUNDS = 4
_FITTED_MODELS, _EFFECTIVE_FOR_A_TERM = 2048, 10
_RIDGE = 0.003  # beside a variance of at most 1/4, it quiets the terms that hardly vary
_SURPRISES = 0.3  # terms in a draw that go against a conditional which is all but certain

LogEvidence = Callable[[Flags], Floats]
"""log Z of each mask. Z itself may be an unbiased estimate."""


@dataclass(frozen=True, eq=False)
class _Conditionals:
    """Terms are drawn in the space's order, each with a probability that is linear in those before."""

    space: ModelSpace
    intercepts: Floats
    slopes: Floats

    @classmethod
    def fitted(cls, space: ModelSpace, masks: Flags) -> "_Conditionals":
        ordered = masks[:, space.order].astype(float)
        root = np.linalg.cholesky(np.atleast_2d(np.cov(ordered.T)) + _RIDGE * np.eye(space.size))
        slopes = np.zeros_like(root)
        slopes[np.ix_(space.order, space.order)] = np.tril(-np.linalg.inv(root / np.diag(root)), -1)
        mean = masks.mean(axis=0)
        return cls(space, mean - slopes @ mean, slopes)

    def _clipped(self, probability: Floats) -> Floats:
        least = _SURPRISES / max(self.space.size, 4)
        return np.clip(probability, least, 1 - least)

    def draw(self, count: int, rng: np.random.Generator) -> Flags:
        masks = np.zeros((count, self.space.size), bool)
        for j in self.space.order:
            probability = self._clipped(self.intercepts[j] + masks @ self.slopes[j])
            masks[:, j] = (rng.random(count) < probability) & self.space.allows(masks, j)
        return masks

    def probability(self, masks: Flags, allowed: Flags) -> Floats:
        each = self._clipped(self.intercepts + masks @ self.slopes.T) * allowed
        return np.where(masks, each, 1 - each).prod(axis=1)


class _Search:
    def __init__(self, space: ModelSpace, log_evidence: LogEvidence) -> None:
        self.space, self._log_evidence = space, log_evidence
        self.masks, self.log_z = np.zeros((0, space.size), bool), np.zeros(0)

    def is_new(self, masks: Flags) -> Flags:
        return ~np.isin(codes_of(masks), codes_of(self.masks))

    def add(self, masks: Flags) -> bool:
        """Whether any was new."""
        masks = masks[np.unique(codes_of(masks), return_index=True)[1]]
        if len(new := masks[self.is_new(masks)]):
            self.log_z = np.concatenate([self.log_z, self._log_evidence(new)])
            self.masks = np.concatenate([self.masks, new])
        return bool(len(new))

    def step_through(self, is_in: bool) -> None:
        """Stepwise from the full model to the empty one, or back. Only the first sees terms that act jointly."""
        mask = np.full(self.space.size, is_in)
        self.add(mask[None])
        while len(steps := self.space.neighbours(mask[None])[0, mask == is_in]):
            self.add(steps)
            steps = steps[steps.sum(axis=1) == steps.sum(axis=1)[np.argmin((steps != mask).sum(axis=1))]]
            mask = steps[np.argmax(self.space.log_prior(steps) + self._log_evidence(steps))]

    def climb(self) -> None:
        """Until the best model of every sum has all its neighbours listed."""
        while True:
            scores = self.space.log_prior(self.masks) + self.log_z
            best = [np.where(own, scores, -np.inf).argmax() for own in (*self.masks.T, *~self.masks.T)]
            if not self.add(np.concatenate(self.space.neighbours(self.masks[np.unique(best)]))):
                return

    def listed(self) -> Sums:
        return Sums(self.space, Sample.of_only(self.masks), self.log_z)

    def next_round(self, last: Sums, draws: int, rng: np.random.Generator) -> Sums:
        space, components = self.space, []
        for own in *~last.sample.masks.T, *last.sample.masks.T:
            # What is left to find lies around the listed models, so weights that rest on few are flattened.
            log_weights = np.nan_to_num(last.log_weights[own], neginf=-1e300)
            log_weights *= power_for_size(log_weights, min(_EFFECTIVE_FOR_A_TERM * space.size, own.sum() / 4))
            picks = resample(log_weights, _FITTED_MODELS, rng)
            components.append(_Conditionals.fitted(space, last.sample.masks[own][picks]))
        errors = last.sum_errors.ravel() ** 2 + 1e-12
        shares = (errors / errors.sum() + 1 / errors.size) / 2
        counts = rng.multinomial(draws, shares)
        masks = np.concatenate([own.draw(n, rng) for own, n in zip(components, counts, strict=True)])
        masks = masks[self.is_new(masks)]
        _, firsts, counts = np.unique(codes_of(masks), return_index=True, return_counts=True)
        new = masks[firsts]
        allowed = np.column_stack([space.allows(new, j) for j in range(space.size)])
        q = sum(share * own.probability(new, allowed) for share, own in zip(shares, components, strict=True))
        before = len(self.masks), 0
        self.add(new)
        sample = Sample(
            self.masks, np.pad(np.log(counts / (draws * q)), before), np.pad(counts, before), draws
        )
        return Sums(space, sample, self.log_z)


def searched(
    space: ModelSpace, log_evidence: LogEvidence, target_se: float, rng: np.random.Generator
) -> tuple[Sample, list[Problem]]:
    """It stops when a round reaches ``target_se`` and agrees with the one before."""
    progress.stage("Searching among the models")
    search, wanted, draws, rounds = _Search(space, log_evidence), _FIRST_NEW, _FIRST_NEW, 0
    search.step_through(True)
    search.step_through(False)
    search.climb()
    last = search.listed()
    with limits.Stop() as stop:
        while len(search.masks) + wanted <= MOST_MODELS:
            before, last, rounds = last, search.next_round(last, draws, rng), rounds + 1
            search.climb()
            se, earlier = last.search_se, before.search_se
            limit = thresholds.SEARCH_ROUNDS_APART * np.hypot(se, earlier) + thresholds.NEGLIGIBLE_GAP
            agrees = np.all(np.abs(last.log_bf - before.log_bf) <= limit) and earlier.max() <= 3 * target_se
            # A climb that finds a better model than any drawn shows that the proposal had not seen its hill.
            unseen = Sums(space, Sample.of_only(search.masks), search.log_z).shares
            is_covered = unseen[..., len(last.log_weights) :].sum(axis=2).max() <= target_se
            if rounds >= _FEWEST_ROUNDS and agrees and is_covered and se.max() <= target_se:
                return last.sample, []
            last = last if is_covered else search.listed()
            wanted *= 2 if rounds >= _FEWEST_ROUNDS - 1 and se.max() > target_se else 1
            draws = int(wanted / max(np.count_nonzero(last.sample.counts) / draws, 1 / _MOST_DRAWS_FOR_A_NEW))
            draws = draws if is_covered else wanted
    cause = (
        f"The search among the models had not settled after {len(search.masks):,} of them, so it may have "
        "missed some that matter."
    )
    if stop:
        return last.sample, [Problem("unfinished_search", cause), of_limit("during that search")]
    return last.sample, [Problem("unfinished_search", cause, "List fewer terms, or pass a larger target_se.")]
