"""What all estimators share: from a model to its integrand, and from an estimate to an `Evidence`."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_z import compat
from pymc_z.diagnostics.limits import of_limits
from pymc_z.diagnostics.problem import warn_unreliable
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.diagnostics.validity import of_compiled_code
from pymc_z.errors import InputError, positive_number, quoted
from pymc_z.evidence.bridge.discrete import read_states
from pymc_z.evidence.bridge.trace_draws import TraceDraws, read_trace
from pymc_z.evidence.data_record import data_record
from pymc_z.evidence.driver import MAX_EVALUATIONS, TARGET_SE, Effort
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exploration import fitted_space
from pymc_z.evidence.integrand import integrand_of
from pymc_z.evidence.prior_mass import Correction, correction_for
from pymc_z.evidence.stopped import unchecked
from pymc_z.evidence.user_reference import UserReference
from pymc_z.flows.options import Flow, flow_in
from pymc_z.graph.compiler.compiling import chosen_backend, require_processor
from pymc_z.graph.compiler.loop_costs import has_black_box
from pymc_z.graph.copies import RowsRV
from pymc_z.graph.digests import digest
from pymc_z.graph.discrete import Units, has_discrete_energies_alone, units_of
from pymc_z.graph.energy_ops import hidden_energies, observed_energies
from pymc_z.graph.formulas import formula_of
from pymc_z.graph.priors.audit import Audit, audit, with_whole_data
from pymc_z.graph.priors.repairs import repaired
from pymc_z.graph.roles import roles
from pymc_z.graph.space import Space, model_in_use
from pymc_z.graph.swept import with_a_free_variable
from pymc_z.montecarlo.discrete.chains import scattered
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.weights import resample
from pymc_z.normalising.model import Normalised, normalised
from pymc_z.results import traces
from pymc_z.results.evidence import FINGERPRINT, IMPROPER_DIMENSIONS, ROLES, SEEDS, Evidence
from pymc_z.runtime import checkpoints, limits, progress, so_far
from pymc_z.runtime.blocks import threads
from pymc_z.runtime.executors import require_executor
from pymc_z.runtime.locking import cached_property
from pymc_z.runtime.random import entropy
from pymc_z.runtime.spot_checks import routes_taken

_CHAINS, _DRAWS = 4, 500
_LARGEST_DETERMINISTIC = 1000
_MOST_STORED_WEIGHTS = 2**16
_MOST_NUMBERS_DRAWN = 2**23


@dataclass
class Job:
    prior_space: Space
    audit: Audit
    allow_improper: bool
    effort: Effort
    seed: list[int]
    notes: list[str]
    normalised: Normalised | None
    unsampled: list[str]
    so_far: so_far.SoFar
    all_fixed: pm.Model | None = None
    """The model, if it has no free variable. The spaces then have a dummy, whose integral is 1."""
    given_draws: xr.Dataset | None = None

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @cached_property
    def space(self) -> Space:
        return fitted_space(self.prior_space)

    @cached_property
    def written_space(self) -> Space:
        return self.prior_space.as_written()

    @cached_property
    def integrand(self) -> Integrand:
        return integrand_of(self.space)

    @property
    def is_discrete(self) -> bool:
        return has_discrete_energies_alone(self.prior_space, self.prior_space.model.free_RVs)

    @cached_property
    def plain_space(self) -> Space:
        return Space(self.prior_space.model, integrable=False)

    @property
    def units(self) -> Units:
        require_processor(self.prior_space.backend)
        return units_of(self.plain_space)

    def states(self, idata: compat.Trace) -> Any:
        """A discrete model's trace as levels, (chain, draw, units)."""
        return None if idata is None else read_states(self.plain_space, self.units, self._usable(idata))

    def _usable(self, idata: compat.Trace) -> compat.Trace:
        if self.all_fixed:
            raise InputError("The model has no free variable, so the trace is not of it. Leave idata= out.")
        if self.unsampled:
            raise InputError(
                f"PyMC samples {quoted(self.unsampled)} with a float dtype, fractional bounds or no "
                "transform, which its distribution does not allow, so the trace is not of this posterior. "
                "Call pz.estimate_z or pz.ais without idata=."
            )
        return idata

    @cached_property
    def correction(self) -> Correction:
        found = correction_for(self.prior_space, self.audit, self.allow_improper, self.effort, self.rng)
        self.so_far.shift = found.value
        return found

    def fingerprint(self, has_target: bool = True) -> float:
        """A number that tells this density from another: its log at a few fixed points, added up.

        Unless the call ``has_target`` anyway, no gradient is compiled for it.
        """
        space, rng = self.prior_space, np.random.default_rng(0)
        if self.is_discrete:
            field = self.units.field
            values = field.log_density(scattered(field.counts, 8, rng))
        else:
            density = space.target().density if has_target else space.heights()
            values = density.log_density(space.initial + rng.normal(0, 0.1, (8, space.dim)))
        return float(np.sum(values, where=np.isfinite(values)))

    def data_groups(self) -> dict[str, xr.Dataset]:
        # Where an energy's Z is estimated, a potential stands in for the likelihood of data that are known.
        observed = self.prior_space.model.observed_RVs
        estimated = not self.normalised and any(isinstance(rv.owner.op, RowsRV) for rv in observed)
        return data_record(self.prior_space, [] if estimated else self.audit.likelihoods)

    def remaining_effort(self) -> Effort:
        """What is asked of the plain integral, once the priors' masses have had their share of the error."""
        allowed = self.effort.target_se
        return self.effort.aiming_at(math.sqrt(max(allowed**2 - self.correction.se**2, allowed**2 / 4)))

    def trace(self, idata: compat.Trace, space: Space | None = None) -> TraceDraws:
        self.given_draws = compat.trace_groups(idata).get("posterior")
        return read_trace(space or self.space, self._usable(idata), self.rng)

    def reference(self, reference: Any) -> UserReference | Flow | None:
        if reference is None:
            return None
        return flow_in("reference", reference, self.prior_space.dim) or UserReference(self.space, reference)

    def finished_or_not(self, find: Callable[[], Estimate]) -> Evidence:
        """The evidence of ``find()`` or, after Ctrl-C or at a limit, of the estimate so far."""
        with limits.Stop() as stop:
            return self.evidence(find())
        if (rough := self.so_far.best) is None or (self.audit.factors and self.so_far.shift is None):
            stop.give_up()
        resumable = "Repeat the call to resume it." if self.effort.runner.checkpoint else ""
        return self.evidence(unchecked(rough, resumable))

    def evidence(self, estimate: Estimate) -> Evidence:
        correction = self.correction
        with limits.lifted():
            return self._reported(estimate, correction)

    def _reported(self, estimate: Estimate, correction: Correction) -> Evidence:
        shift = correction.value
        parts, problems = (
            estimate.se_parts + SeParts(prior_mass=correction.se),
            estimate.problems + correction.problems,
        )
        groups = self._posterior(estimate) | estimate.groups | self.data_groups()
        if estimate.supported_draws < np.inf:
            groups["posterior"].attrs["supported_draws"] = estimate.supported_draws
        if estimate.log_weights is not None and estimate.method != "exact":
            log_weights = estimate.log_weights[:_MOST_STORED_WEIGHTS] + shift
            groups["weights"] = traces.dataset({"log_weight": log_weights}, None, ["particle"])
            fingerprint = self.fingerprint(has_target=estimate.as_written is None)
            groups["weights"].attrs |= {SEEDS: float(self.seed[0] >> 11), FINGERPRINT: fingerprint}
        for name in groups.keys() & {"bridge", "reverse"}:
            groups[name] = groups[name] + shift
        if "observed_data" in groups:
            groups["observed_data"].attrs[IMPROPER_DIMENSIONS] = correction.improper_dimensions
        if self.normalised and (posterior := groups.get("posterior", self.given_draws)):
            names = [rv.name for rv in self.prior_space.model.free_RVs]
            arrays = {name: posterior[name].transpose("chain", "draw", ...).to_numpy() for name in names}
            gap, of_nodes = self.normalised.judged({k: np.concatenate(v) for k, v in arrays.items()})
            parts, problems = parts + SeParts(normaliser=gap), problems + of_nodes
        if self.all_fixed:
            self._hide_the_dummy(groups, self.all_fixed)
        bounds, margin = estimate.bounds, 3 * correction.se
        runner = self.effort.runner
        kept = runner.checkpoint.notes if runner.checkpoint else []
        if slow := " and a ".join(sorted(routes_taken() - {"lanes", "JAX"})):
            kept = [f"The fast compiler lacks part of this model, so that ran in a slower {slow}.", *kept]
        elif estimate.as_written:
            kept = ["All of the model ran on the fast compiler.", *kept]
        evidence = Evidence(
            estimate.log_z + shift,
            parts.total,
            se_parts=parts,
            problems=(*problems, *of_limits(problems), *of_compiled_code()),
            method=estimate.method,
            idata=compat.make_trace(groups),
            notes=(*self.notes, *estimate.notes, *correction.notes, *runner.workers.notes, *kept),
            correction=shift,
            ess=estimate.ess,
            pareto_k=estimate.pareto_k,
            bounds=bounds and (bounds[0] + shift - margin, bounds[1] + shift + margin),
            evaluations=self._evaluations(),
        )
        warn_unreliable(evidence.problems, "This estimate of log Z is not reliable.")
        return evidence

    def _hide_the_dummy(self, groups: dict[str, xr.Dataset], model: pm.Model) -> None:
        if "posterior" in groups:  # which keeps the deterministics, for `average`
            groups["posterior"] = groups["posterior"].drop_vars(self.prior_space.names)
        if "observed_data" in groups:
            groups["observed_data"].attrs[ROLES] = json.dumps(roles(model))

    def _evaluations(self) -> int | None:
        """A black box is spared the points that it has seen, so its calls are counted where they are made."""
        calls = self.effort.runner.evaluator.calls
        if calls and has_black_box([self.prior_space.model.logp()]):
            return calls
        return round(limits.call().evaluations) or None

    def _posterior(self, estimate: Estimate) -> dict[str, xr.Dataset]:
        """Each chain is resampled from particles of its own, so that R-hat compares independent runs."""
        if estimate.x is None or estimate.log_weights is None:
            return {}
        log_weights = estimate.log_weights[: len(estimate.x)]
        shares = np.array_split(np.arange(len(estimate.x)), _CHAINS)
        shares = [share for share in shares if np.isfinite(log_weights[share]).any()]
        in_levels = estimate.x.dtype.kind == "i"
        space = self.plain_space if in_levels else self.written_space if estimate.as_written else self.space
        draws = int(np.clip(_MOST_NUMBERS_DRAWN // (_CHAINS * space.dim), 4, _DRAWS)) if in_levels else _DRAWS
        picks = [share[resample(log_weights[share], draws, self.rng)] for share in shares]
        x: Any = estimate.x[np.concatenate(picks)]
        x = estimate.as_written(x, self.rng) if estimate.as_written else x
        small = [slot.variable for slot in space.deterministics() if slot.size <= _LARGEST_DETERMINISTIC]
        if in_levels:
            natural = self.units.natural(x)
            natural |= space.to_natural(self.units.alphabet.values(x), small) if small else {}
        else:
            natural = space.to_natural(x, space.model.free_RVs + small)
        shape = len(shares), draws
        chains = {name: values.reshape(*shape, *values.shape[1:]) for name, values in natural.items()}
        return {"posterior": traces.dataset(chains, space.model)}


@contextmanager
def job_for(
    model: Any,
    *,
    prior: Any = None,
    allow_improper: Any = False,
    target_se: Any = TARGET_SE,
    max_evaluations: Any = None,
    max_seconds: Any = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
    backend: Any = None,
    executor: Any = None,
    checkpoint: Any = None,
    method: str = "",
) -> Iterator[Job]:
    """A ``checkpoint`` is resumed only by the same ``method``."""
    budget = (
        MAX_EVALUATIONS
        if max_evaluations is None
        else int(positive_number("max_evaluations", max_evaluations, 10**8))
    )
    effort, seed = Effort(positive_number("target_se", target_se, 0.02), budget), entropy(random_seed)
    if not isinstance(allow_improper, bool | np.bool_):
        raise InputError(f"allow_improper must be True or False; got {allow_improper!r}.")
    if executor is not None:
        require_executor(executor)
    given, backend, evaluator = model_in_use(model), chosen_backend(backend), effort.runner.evaluator
    evaluator.workers.executor = executor
    whole = with_whole_data(given)
    notes = [] if whole is given else ["Each pm.Minibatch was replaced by the whole of its data."]
    notes += formula.notes if (formula := formula_of(given)) else []
    repair = repaired(whole)
    whole, notes = repair.model, notes + repair.notes
    all_fixed = whole if whole.observed_RVs and not whole.free_RVs else None
    if all_fixed:
        whole = with_a_free_variable(whole)
        notes.append("The model has no free variable, so Z is its likelihood.")
    with threads(cores), limits.limited(max_seconds, max_evaluations), ExitStack() as stack:
        stack.enter_context(progress.showing(progressbar))
        with limits.uncounted():  # it is kept, so only a first call would pay
            summed = normalised(whole)[0] if observed_energies(whole) or hidden_energies(whole) else None
        progress.stage("Compiling the model")
        with limits.compiling():
            space = Space(summed.model if summed else whole, integrable=True, backend=backend)
            improper = bool(allow_improper)
            audited = audit(space, prior, improper)
        record = stack.enter_context(so_far.aside())
        progress.follow(record)
        job = Job(space, audited, improper, effort, seed, notes, summed, repair.unsampled, record, all_fixed)
        if checkpoint is not None:
            with limits.lifted():
                fingerprint = job.fingerprint()
            settings = {
                "method": method,
                "model or data": fingerprint,
                "target_se": effort.target_se,
                "max_evaluations": budget,
                "backend": backend,
            }
            graph = digest([space.model.logp()])
            seeded = random_seed is not None
            kept = stack.enter_context(checkpoints.opened(checkpoint, settings, graph, seed, seeded))
            evaluator.checkpoint, job.seed = kept, kept.seed
        with limits.evaluated_by(evaluator):
            yield job
