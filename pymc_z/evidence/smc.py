"""Sequential Monte Carlo on independent islands, for a density on real space."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.bounds import bounds
from pymc_z.errors import SamplingError
from pymc_z.evidence import flow_reference
from pymc_z.evidence.ais import Annealing, OnIntegrand, path_group
from pymc_z.evidence.block_runner import Run
from pymc_z.evidence.driver import OWN_REFERENCE, Effort, Plan, drive
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exploration import explore
from pymc_z.flows.options import Flow
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.mcmc.walks import far_walk
from pymc_z.montecarlo.missed_mass import RESOLUTION, ROUNDING, share_of_modes
from pymc_z.montecarlo.pilot import covering_reference
from pymc_z.montecarlo.references.box import Box, InBox
from pymc_z.montecarlo.references.marginals import Marginals
from pymc_z.montecarlo.references.mixture import Reference
from pymc_z.montecarlo.smc.fitting import Cloud
from pymc_z.montecarlo.smc.islands import DRAWS, Islands
from pymc_z.montecarlo.smc.pilot import Pilot, population_for, run_pilot
from pymc_z.montecarlo.smc.population import Tempered, log_ratios
from pymc_z.montecarlo.weights import log_mean, resample, spread_sample
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats

_ISLANDS, _KEPT_ISLANDS = 192, 1024
_SIZE = 32
_MOST_AT_A_STAGE, _TYPICAL_STAGES = 512, 40
_REFITS, _REFINEMENTS = 3, 2
_WORTHWHILE_GAIN = 0.1  # in KL divergence, which goes about as the square of the stages
_LOW = 1.0  # in log Z
_BY_CHANCE = 10.0  # particles' worth of mass that may outweigh all of a good reference's draws
_DIRECT_SHARE = 0.15  # of the reference's draws that are effective, past which no move pays
_JUDGES, _FURTHER = 512, 32


@dataclass(eq=False)
class Resampling(OnIntegrand):
    """With no ``reference``, a first pilot from the broad start scouts for the mass, and one is fitted."""

    reference: Reference | None = None
    remedy: str = Annealing.remedy
    method = "smc"
    outlier = math.log(8)

    def plan(self, effort: Effort) -> Plan:
        self._pilots, self._refinements = list[Pilot](), 0
        target, box, found, rng = self.integrand.target, Box(self.integrand.uniform), self.found, self.rng
        if self.reference:
            path = Tempered(target, self.reference)
        elif scout := self._scout(effort):
            path = Cloud.of(scout, rng).fitted(found, box, rng)[0]
        else:
            path = Tempered(target, covering_reference(target, found, rng)[0])
        for refits in reversed(range(_REFITS + 1)):
            if (pilot := self._piloted(path, effort)) is None:
                raise SamplingError(f"No draw of the reference has any density. {self.remedy}")
            cloud, stages = Cloud.of(pilot, rng), len(pilot.stages)
            is_short = stages <= 2 and cloud.beyond(pilot.top) > _BY_CHANCE / len(pilot.x)
            if self.reference or not refits or (stages == 1 and not is_short):
                break
            path, gain = cloud.fitted(found, box, rng)
            # A reference fitted to a pilot that came out low is too narrow where that one did not reach.
            was_low = pilot.log_z > self._pilots[-2:][0].log_z + _LOW
            if not (is_short or was_low) and gain < _WORTHWHILE_GAIN * (1 + stages**2):
                break
        self._direct = self._direct_draws(cloud, is_short, effort)
        return self._plan(effort, sum(pilot.evaluations for pilot in self._pilots))

    def _direct_draws(self, cloud: Cloud, is_short: bool, effort: Effort) -> int:
        """The fewest draws of the reference that do without moves; 0 if none do. More may reach further."""
        pilot, path = cloud.pilot, cloud.pilot.path
        if pilot.direct_share <= _DIRECT_SHARE or not is_short:
            return len(pilot.x) * (pilot.direct_share > _DIRECT_SHARE)
        if path.target.is_opaque or (count := _FURTHER * len(pilot.x)) > effort.left(path.cost) / 16:
            return 0
        top = log_ratios(path.evaluated(path.reference.draw(count, self.rng), self.rng)).max()
        return count * (cloud.beyond(top) <= _BY_CHANCE / len(pilot.x))

    def _scout(self, effort: Effort) -> Pilot | None:
        """The search of an opaque density has been one already."""
        target = self.integrand.target
        return None if target.is_opaque else self._piloted(Tempered(target, self.integrand.start()), effort)

    def _piloted(self, path: Tempered, effort: Effort) -> Pilot | None:
        progress.stage(f"Pilot round {len(self._pilots) + 1}")
        room = effort.left(path.cost) / 8 / _TYPICAL_STAGES
        size = 64 * int(np.clip(room / 4 // 64, 2, population_for(path.target) // 64))
        pilot = run_pilot(path, size, float(np.clip(room / size, 4, _MOST_AT_A_STAGE)), self.rng)
        self._pilots += [pilot] if pilot else []
        return pilot

    def _plan(self, effort: Effort, spent: float) -> Plan:
        """A longer path wastes less than more islands do, so the fewest should about reach the target."""
        pilot = self._pilots[-1]
        size, least = _SIZE * 2**self._refinements, _ISLANDS
        if self._direct and not self._refinements:
            size, repeats, variance = _SIZE // 2, 0, 1 / pilot.direct_share - 1
            least = max(least, self._direct // size)
        else:
            once, variance = Islands.following(pilot, 1, size), pilot.variance
            room = effort.left(once.cost) / 2 / _ISLANDS / once.evaluations
            wanted = math.ceil(variance / (_ISLANDS * _SIZE * effort.target_se**2)) * 2**self._refinements
            repeats = int(np.clip(room, 1, max(wanted, 1)))
            size, variance = int(np.clip(size * room, 2, size)), variance / repeats
        self._islands = islands = Islands.following(pilot, repeats, size)
        # Unasked, it runs for as long as its pilots took, up to the precision that the checks can vouch for.
        spare = min(spent, effort.left(islands.cost) / 4) / islands.evaluations
        is_generous = effort.generous and not pilot.path.target.is_opaque
        fewest = max(least, int(min(spare, variance / size / RESOLUTION**2)) * is_generous)
        checking = 5 * _JUDGES * islands.evaluations / size + _ISLANDS * islands.evaluations / 8
        dim = DRAWS * (self.integrand.target.dim + 1)
        plan = Plan(islands, dim, fewest, spent, kept=_KEPT_ISLANDS, rough=True, checking=checking)
        # Far more islands than were foreseen mean heavy tails, which a better plan cures sooner.
        most = 4 * max(fewest, math.ceil(variance / size / effort.target_se**2))
        return replace(plan, most=most) if self._refinements < _REFINEMENTS else plan

    def draws_of(self, particles: Floats) -> Floats:
        return np.concatenate(particles[..., :-1])

    def particles(self, run: Run) -> tuple[Floats, Floats]:
        """Each of an island's draws bears the island's weight."""
        return self.draws_of(run.x), np.repeat(run.log_weights, DRAWS)

    def missed_share(self, run: Run) -> float:
        """By the search's draws, the first pilot's, and the run's own after a walk that trusts no fit."""
        pilot, found, rng, islands = self._pilots[-1], self.found, self.rng, self._islands
        x, log_weights = self.particles(run)
        is_alive = np.isfinite(log_weights := log_weights[: len(x)]).any()
        own = x[resample(log_weights, _JUDGES, rng)] if is_alive else spread_sample(pilot.x, _JUDGES)
        walks = pilot.affordable_walks(_JUDGES, 16)
        own = pilot.walked(own, rng, walks) if walks else own
        own = far_walk(pilot.path.target, found.modes.peaks, own, _ISLANDS * islands.evaluations / 8, rng)
        # Draws come in clumps. Moves scatter one in a tail, but not one in a missed mode.
        others = [pilot.walked(spread_sample(y, _JUDGES), rng) for y in (found.x, self._pilots[0].x)]
        judges, top, modes = np.vstack([own, *others]), run.x[..., -1].max() + ROUNDING, found.modes
        reverse = islands.backward(judges, rng)
        self._reverse = reverse[: len(own)]
        self._least_covered = np.repeat(judges[np.argsort(-reverse)[: _JUDGES // 8]], 4, axis=0)
        shares = [np.mean(part > top) for part in np.split(reverse, np.cumsum([len(own), len(others[0])]))]
        return float(max(*shares, share_of_modes(islands, modes, top, log_mean(run.log_weights), rng)))

    def complete(self, run: Run, estimate: Estimate) -> None:
        super().complete(run, estimate)
        islands, rng = self._islands, self.rng
        for pilot in self._pilots:  # a poor one comes out low
            gap = pilot.log_z - estimate.log_z
            cause = f"A pilot run put log Z higher by {gap:.2g}, so the islands missed part of the density."
            if problems := of_gap(
                gap - pilot.bias, math.hypot(2 * pilot.se, estimate.se), cause, self.remedy
            ):
                estimate.problems += problems
                break
        estimate.bounds = bounds(run.log_weights, rng.permutation(self._reverse))
        voyage = islands.run(max(128 // islands.size, 1), rng)
        estimate.groups["annealing"] = path_group(
            beta=islands.betas[1:], acceptance_rate=voyage.acceptance, ess_share=voyage.ess_share
        )
        estimate.notes.append(_note_on(islands, run.size))

    def refine(self, run: Run, estimate: Estimate, effort: Effort) -> Plan | None:
        """Larger islands on a longer path, from a reference that covers what was missed."""
        cost = _ISLANDS * self._islands.evaluations
        if self._refinements == _REFINEMENTS or effort.left(self._islands.cost) < 6 * cost:
            return None
        self._refinements += 1
        if self.reference or estimate.x is None:
            return self._plan(effort, 0)
        cloud, box = Cloud.of(self._pilots[-1], self.rng), Box(self.integrand.uniform)
        path = cloud.fitted(self.found, box, self.rng, self._least_covered)[0]
        return self._plan(effort, pilot.evaluations) if (pilot := self._piloted(path, effort)) else None


def _note_on(islands: Islands, count: int) -> str:
    kinds = list(dict.fromkeys(move.name for move in islands.moves))
    moves = f"these moves: {', '.join(kinds)}" if kinds else "no moves, as the reference was close"
    fitted = islands.path.reference
    is_product = isinstance(fitted.reference if isinstance(fitted, InBox) else fitted, Marginals)
    reference = " The reference is a product of fitted marginals." if is_product else ""
    return f"{count:,} islands of {islands.size} particles took {moves}.{reference}"


def resampled(
    integrand: Integrand,
    effort: Effort,
    rng: np.random.Generator,
    draws: Floats | None = None,
    reference: Reference | Flow | None = None,
) -> Estimate:
    found = explore(integrand, rng, draws).joined_by(draws)
    remedy, notes = OWN_REFERENCE if reference else Annealing.remedy, []
    if isinstance(reference, Flow):
        trainer = flow_reference.from_search(reference, integrand.target, found, effort, rng)[0]
        effort = effort.within(effort.max_evaluations - trainer.evaluations)
        reference, remedy, notes = trainer.reference, Annealing.remedy, [flow_reference.note_on(trainer)]
    estimate = drive(Resampling(integrand, found, rng, reference, remedy), effort)
    estimate.notes += notes
    return estimate
