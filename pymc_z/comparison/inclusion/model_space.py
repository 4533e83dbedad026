"""The models as masks, True where a term is in: their prior, and each term's sums over them.

Nothing here knows how a model's evidence is found.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_z.errors import InputError, quoted
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Flags, Floats, Integers

MOST_TERMS = 64
"""A mask is then one integer."""
_MOST_LINKED_MODELS = 2**22


def codes_of(masks: Flags) -> Integers:
    return masks @ (np.int64(1) << np.arange(masks.shape[1]))


class ModelSpace:
    """Each term is in with its own ``probability``, given that none is in without the terms that it needs.

    ``needs[j, i]`` says that term j needs term i.
    """

    def __init__(self, names: list[str], probability: Floats, needs: Flags) -> None:
        self.names, self.size = names, len(names)
        for through in range(self.size):
            needs = needs | np.outer(needs[:, through], needs[through])
        self.needs, self.order = needs, np.argsort(needs.sum(axis=1), kind="stable")
        self._log_odds = np.log(probability) - np.log1p(-probability)
        self._log_total, self.count, self.prior_log_odds = 0.0, 1, np.zeros(self.size)
        groups, labels = connected_components(needs, directed=False)
        for linked in (labels == group for group in range(groups)):
            masks = self.enumerated(linked)
            log_weights = masks @ self._log_odds
            self._log_total += float(log_sum(log_weights))
            self.count *= len(masks)
            for j in np.flatnonzero(linked):
                self.prior_log_odds[j] = log_sum(log_weights[masks[:, j]]) - log_sum(
                    log_weights[~masks[:, j]]
                )

    def enumerated(self, terms: Flags | None = None) -> Flags:
        """All the models; or all those of only these ``terms``."""
        masks = np.zeros((1, self.size), bool)
        for j in self.order if terms is None else self.order[terms[self.order]]:
            with_it = masks[self.allows(masks, j)]
            with_it[:, j] = True
            if len(masks := np.concatenate([masks, with_it])) > _MOST_LINKED_MODELS:
                raise InputError(
                    f"The interactions among {quoted(np.array(self.names)[masks.any(axis=0)].tolist())} allow "
                    f"over {_MOST_LINKED_MODELS:,} models, too many to find their prior. List fewer terms."
                )
        return masks

    def allows(self, masks: Flags, term: int) -> Flags:
        return masks[:, self.needs[term]].all(axis=1)

    def log_prior(self, masks: Flags) -> Floats:
        return masks @ self._log_odds - self._log_total

    def neighbours(self, masks: Flags) -> Flags:
        """With each term switched, (models, terms, terms). What it needs comes in, and what needs it goes."""
        own, masks = np.eye(self.size, dtype=bool), masks[:, None]
        return np.where(masks.mT, masks & ~(own | self.needs.T), masks | own | self.needs)


@dataclass(frozen=True, eq=False)
class Sample:
    """Distinct models that stand for all.

    Those with a ``count`` of 0 stand for themselves. The others came up so many times in ``draws`` draws, and
    each stands for exp(``log_multiplicity``) models like it.
    """

    masks: Flags
    log_multiplicity: Floats
    counts: Integers
    draws: int = 1

    @classmethod
    def of_only(cls, masks: Flags) -> "Sample":
        return cls(masks, np.zeros(len(masks)), np.zeros(len(masks), np.int64))


class Sums:
    """Of prior × evidence: over the models without each term, and over those with it.

    Each sum is kept as its own logarithm, so neither is lost beside the other. ``shares``, (2, terms,
    models), are the models' parts of them.
    """

    def __init__(self, space: ModelSpace, sample: Sample, log_z: Floats) -> None:
        self.sample = sample
        self.log_weights = space.log_prior(sample.masks) + sample.log_multiplicity + log_z
        self.log_total = float(log_sum(self.log_weights))
        logs = np.where([~sample.masks.T, sample.masks.T], self.log_weights, -np.inf)
        log_sums = log_sum(logs)
        logs -= np.nan_to_num(log_sums, neginf=0.0)[..., None]
        self.shares = np.exp(logs, out=logs)
        self.log_odds = log_sums[1] - log_sums[0]
        self.log_bf = self.log_odds - space.prior_log_odds

    def _sampling_variance(self, shares: Floats) -> Floats:
        drawn = self.sample.counts > 0
        own = shares[..., drawn]
        return np.maximum(own**2 @ (1 / self.sample.counts[drawn]) - own.sum(-1) ** 2 / self.sample.draws, 0)

    @property
    def sum_errors(self) -> Floats:
        """The relative error of each sum from drawing the models, (2, terms)."""
        return np.sqrt(self._sampling_variance(self.shares))

    @property
    def search_se(self) -> Floats:
        """Of each log Bayes factor. Past the heaviest draw, a heavy tail holds about as much again."""
        drawn = self.sample.counts > 0
        heaviest = np.max(self.shares[..., drawn] / self.sample.counts[drawn], axis=(0, 2), initial=0.0)
        return np.sqrt(self._sampling_variance(self.shares[1] - self.shares[0]) + heaviest**2)

    def se_from(self, errors: Floats) -> Floats:
        """Of each log Bayes factor, from independent ``errors`` in the models' log Z."""
        return np.sqrt(self.shares.sum(axis=0) ** 2 @ errors**2)
