"""Each submodel's evidence, to the precision that its share of the sums calls for.

Every model gets a quick estimate. One that matters gets more draws, and if its weights still fail their
checks, the whole of `estimate_z`. That also checks the quick way, which cannot see a second mode.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors

from pymc_z import compat
from pymc_z.comparison.inclusion.model_space import ModelSpace, Sample, Sums, codes_of
from pymc_z.comparison.inclusion.quick import Quick, draws_at
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.limits import REACHED, of_limit
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import InputError, ReliabilityWarning, SamplingError, quiet, quoted
from pymc_z.evidence.driver import TARGET_SE
from pymc_z.evidence.job import Job
from pymc_z.graph.masking import Masked, MaskedSpace
from pymc_z.posterior.evidence import evidence_of
from pymc_z.results.evidence import Evidence, problems_of
from pymc_z.results.inclusion import label_of
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Flags, Floats, Integers

MOST_THOROUGH = 256
"""The calls of `estimate_z`, about a second each, that are made unless ``max_seconds`` is given."""
_LOOSEST_SE = 0.1
_SHARE_FOR_FULL = 0.5  # of the limits
_COMPARISONS, _CHECKED_LEVEL = 2, 2  # the full model and the best, or the best that passed their checks
_NEEDED = 3.0  # the log Bayes factor of a term past which the best model without it is compared too
_LAST_CHANCE = 3  # the level past which more draws do not mend a proposal
_FEWEST_TO_ADAPT = 4  # effective draws
_FEW_MODELS, _SPARE_DRAWS = 128, 2**20
_EFFECTIVE_FOR_A_DRAW = 4

_ROW = np.dtype(
    [
        ("log_z", float),
        ("se", float),
        ("ess", float),
        ("sound", bool),
        ("level", np.int64),
        ("first", float),  # the most that the first estimate, by its own error, allows log Z to be
        ("asked", float),  # the target_se of its estimate_z; infinite if it has had none
        ("thorough", bool),  # whether its result is the one in use
    ]
)


@dataclass(eq=False)
class Submodels:
    """``job`` is of the masked model with every term in, and ``options`` are for `estimate_z`.

    If an energy's Z must be estimated, ``masked`` lacks its likelihood, and ``unnormalised`` has it.
    """

    job: Job
    masked: Masked
    space: ModelSpace
    target_se: float
    most_thorough: int
    options: dict[str, Any]
    unnormalised: Masked | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        job, audit = self.job, self.job.audit
        self.rng, self._shift = job.rng, job.correction.value
        self._masks, self.rows = np.zeros((0, self.space.size), bool), np.zeros(0, _ROW)
        self._evidences: dict[int, Evidence] = {}
        self._numbers: dict[int, int] = {}
        self._shortfall, self._has_other_modes, self._compared = 0.0, False, 0
        unnormalised = {*audit.log_masses, *(rv.name for own in audit.factors for rv in own.variables)}
        self.flat = MaskedSpace(self.masked, job.space, unnormalised)
        joint = [term for factor in audit.factors if not factor.parents for term in factor.terms]
        # A prior's mass is found once, so it must be that of every model.
        is_smooth = not job.space.discrete.any() and self.masked.switches not in set(ancestors(joint))
        density = self.flat.density() if is_smooth and not self.unnormalised else None
        if density is None and self.space.count > self.most_thorough:
            raise InputError(
                f"Each of the {self.space.count:,} models needs an estimate of its own, as the model has "
                "discrete variables, no gradient, an observed energy whose Z cannot be summed, or a prior "
                f"whose mass changes with the terms. List at most {int(math.log2(MOST_THOROUGH))} terms, "
                "or 15 if you pass max_seconds=."
            )
        full = np.ones((1, self.space.size), bool)
        asked = max(self.target_se, TARGET_SE) / math.sqrt(2)
        with limits.share(_SHARE_FOR_FULL):
            evidence = self._estimate_z(full[0], asked)
        draws = self._flat_draws(full[0], evidence)
        self._quick = None if density is None else Quick(self.flat, density, draws)
        self._check(int(self.numbers(full)[0]), evidence, asked)

    def numbers(self, masks: Flags) -> Integers:
        """The row of each of these distinct models. Those that are new get their first estimate."""
        codes = codes_of(masks).tolist()
        if new := [i for i, code in enumerate(codes) if code not in self._numbers]:
            rows = np.zeros(len(new), _ROW)
            rows["log_z"], rows["se"], rows["asked"] = -np.inf, 1.0, np.inf
            if self._quick:
                rows = self._quickly(masks[new], rows)
            rows["first"] = rows["log_z"] + thresholds.ROUGH_ERRORS * rows["se"]
            self._numbers |= {codes[i]: len(self.rows) + k for k, i in enumerate(new)}
            self._masks, self.rows = np.concatenate([self._masks, masks[new]]), np.append(self.rows, rows)
        return np.array([self._numbers[code] for code in codes], np.int64)

    def log_z(self, masks: Flags) -> Floats:
        numbers = self.numbers(masks)
        return self.rows["log_z"][numbers]

    def _quickly(self, masks: Flags, rows: Any) -> Any:
        assert self._quick
        log_z, se, rows["ess"], rows["sound"] = self._quick.estimates(masks, rows["level"], self.rng)
        rows["log_z"], rows["se"] = log_z + self._shift, np.where(np.isfinite(se), se, 1.0)
        return rows

    def _raise(self, numbers: Integers, levels: Integers | int) -> None:
        rows = self.rows[numbers]
        rows["level"] = np.minimum(levels, self._top_level)
        self.rows[numbers] = self._quickly(self._masks[numbers], rows)

    @property
    def _top_level(self) -> int:
        return self._quick.top_level if self._quick else 0

    def _estimate_z(self, mask: Flags, target_se: float) -> Evidence:
        for masked in filter(None, (self.masked, self.unnormalised)):
            masked.choose(mask)
        try:
            with quiet(ReliabilityWarning):  # an energy whose Z could be summed has been already
                options = self.options | {"target_se": target_se, "random_seed": self.rng}
                return evidence_of((self.unnormalised or self.masked).model, "estimated", **options)
        except SamplingError as error:
            if mask.all():
                raise
            out = quoted(name for name, is_in in zip(self.space.names, mask, strict=True) if not is_in)
            raise InputError(
                f"The model has no evidence with {out} at 0. List only terms that can be 0, such as "
                f"coefficients and the scales of normal random effects. {error}"
            ) from error

    def _flat_draws(self, mask: Flags, evidence: Evidence) -> Floats:
        if (posterior := compat.trace_groups(evidence.idata).get("posterior")) is None:
            limits.check()
            raise SamplingError(f"There are no posterior draws to go on from. {' '.join(evidence.problems)}")
        self.masked.choose(mask)
        space = self.job.space.recipe()()
        # In the model's order, and by position, as a trace may have changed a name.
        arrays = (np.concatenate(own.to_numpy()) for own in posterior.values())
        draws = {slot.name: own for slot, own in zip(space.natural, arrays, strict=True)}
        return space.from_natural(draws, self.rng)

    def _check(self, number: int, evidence: Evidence, asked: float) -> None:
        """Set the quick estimate against this one, and keep the better."""
        is_quick = self.rows["sound"][number] and not self.rows["thorough"][number]
        if is_quick and self.rows["level"][number] < _CHECKED_LEVEL:
            self._raise(np.array([number]), _CHECKED_LEVEL)
        row, self._evidences[number] = self.rows[number], evidence
        gap, is_quick = evidence.log_z - row["log_z"], is_quick and row["sound"]
        disagrees = is_quick and of_gap(abs(gap), math.hypot(evidence.se, row["se"]), "", "")
        if disagrees and evidence.reliable and not self._has_other_modes:
            self._has_other_modes = True
            self.notes.append(
                f"Importance sampling around one peak was out by {abs(gap):.2g} in log Z for "
                f"{self._label(number)!r}, as where there are several modes, so no such estimate was trusted."
            )
        if np.isfinite(row["first"]):
            self._shortfall = max(self._shortfall, evidence.log_z - row["first"])
        row["asked"], self._compared = asked, self._compared + bool(is_quick)
        if disagrees or not is_quick or evidence.se < row["se"]:
            self._use(number)

    def _use(self, number: int) -> None:
        row, evidence = self.rows[number], self._evidences[number]
        row["log_z"], row["se"], row["sound"], row["thorough"] = evidence.log_z, evidence.se, True, True

    def _label(self, number: int) -> str:
        return label_of(self.space.names, self._masks[number])

    def is_rough(self, rows: Any) -> Flags:
        return ~rows["thorough"] & (~rows["sound"] | self._has_other_modes)

    def slack(self, rows: Any) -> Floats:
        """How far each log Z may be too low. A rough estimate is judged by those that were checked."""
        allowed = thresholds.ROUGH_ERRORS * rows["se"] + thresholds.UNSEEN_MODE * self._has_other_modes
        return np.where(self.is_rough(rows), np.minimum(allowed + self._shortfall, 600), 0.0)

    def refine(self, sample: Sample) -> list[Problem]:
        numbers = self.numbers(sample.masks)
        progress.stage("Refining the models that matter")
        with limits.Stop() as stop:
            self._mend_cheaply(numbers)
            while self._improve(sample, numbers):
                pass
        problems: dict[str, Problem] = {}
        for number, evidence in self._evidences.items():
            for problem in problems_of(evidence):
                context = f"The estimate for the model {self._label(number)!r} is not reliable."
                problems.setdefault(problem.code, problem.within(context))
        rows = self.rows[numbers]
        missed = Sums(self.space, sample, rows["log_z"]).shares @ np.expm1(self.slack(rows))
        if missed.max() > self.target_se or np.isneginf(rows["log_z"]).any():
            cause = (
                f"{np.sum(self.is_rough(rows)):,} of the models have only rough estimates, and some of those "
                f"may matter. {len(self._evidences):,} had an estimate of their own."
            )
            remedy = "" if stop else "List fewer terms, or pass max_seconds= to allow more."
            problems["rough_models"] = Problem("rough_models", cause, remedy, missed.max(), self.target_se)
        if stop:
            late = of_limit("before the models' estimates were checked")
            problems[late.code] = late
        # An estimate knows only of the work that it would need itself.
        for code in REACHED & problems.keys():
            own = problems[code]
            problems[code] = Problem(code, own.cause, limits.call().what_to_raise, own.value, own.limit)
        return list(problems.values())

    def _mend_cheaply(self, numbers: Integers) -> None:
        """Try again the models that failed, as far as that costs little, whether they matter or not.

        Where many first runs fail, the rest have passed by missing a tail, and come out low.
        """
        first = numbers[(self.rows["level"][numbers] == 0) & ~self.rows["thorough"][numbers]]
        if first.size <= _FEW_MODELS or np.mean(~self.rows["sound"][first]) > thresholds.FAILING_SHARE:
            self.rows["sound"][first] = False
        for level in range(1, min(_CHECKED_LEVEL, self._top_level) + 1):
            failed = numbers[self._is_hopeful(rows := self.rows[numbers]) & (rows["level"] < level)]
            if 0 < failed.size * draws_at(level) <= _SPARE_DRAWS:
                self._raise(failed, level)

    @staticmethod
    def _is_hopeful(rows: Any) -> Flags:
        """Whether it failed, and more draws and adapting may mend that."""
        tries = np.where(rows["ess"] > _FEWEST_TO_ADAPT, _LAST_CHANCE, 1)
        return ~rows["sound"] & (rows["level"] < tries)

    def _improve(self, sample: Sample, numbers: Integers) -> bool:
        """Take the cheapest step that is needed, if any is."""
        rows = self.rows[numbers]
        sums, growth = Sums(self.space, sample, rows["log_z"]), np.expm1(self.slack(rows))
        unknown, rough = np.isneginf(rows["log_z"]), self.is_rough(rows)
        share = np.where(unknown, 1.0, sums.shares.max(axis=(0, 1)))
        # If each model's variance is in inverse proportion to its share, a sum's is half the target's.
        wanted = self.target_se / np.sqrt(2 * np.clip(share * (1 + growth), 1e-300, 1))
        missed, allowed = sums.shares @ growth, self.target_se / 2
        worst = sums.shares[np.unravel_index(missed.argmax(), missed.shape)] * growth
        matters = (missed.max() > allowed) & (share * growth > allowed / len(rows))
        hopeful = matters & self._is_hopeful(rows)
        coarse = ~rough & (rows["se"] > wanted / 2)
        more = (coarse | hopeful) & ~rows["thorough"] & (rows["level"] < self._top_level)
        if more.any() and not self._has_other_modes:
            steps = np.where(coarse & (rows["se"] > wanted), 2, 1)
            self._raise(numbers[more], (rows["level"] + steps)[more])
            return True
        for number in numbers[rough & np.isfinite(rows["asked"])]:
            self._use(int(number))
            return True
        trusted, compared = np.flatnonzero(~rough & ~rows["thorough"]), np.flatnonzero(~rough)
        candidates = [
            *np.flatnonzero(unknown),
            *[worst.argmax()] * bool(matters.any()),
            *np.flatnonzero(
                ~rough & (rows["se"] > wanted) & (rows["asked"] > thresholds.IMPRECISION * wanted)
            ),
        ]
        # Without a term that the data need, a model peaks where the full one's draws never went.
        groups = [compared[~sample.masks[compared, j]] for j in np.flatnonzero(sums.log_bf > _NEEDED)]
        for group in [trusted] * (self._compared < _COMPARISONS) + groups:
            best = group[np.argsort(-sums.log_weights[group])[:1]]
            candidates += list(best[np.isinf(rows["asked"][best])])
        if not candidates or len(self._evidences) >= self.most_thorough:
            return False
        asked = min(wanted[(i := candidates[0])], _LOOSEST_SE)
        self._check(int(numbers[i]), self._estimate_z(sample.masks[i], asked), asked)
        return True

    @property
    def methods(self) -> tuple[str, ...]:
        thorough = [own.method for number, own in self._evidences.items() if self.rows["thorough"][number]]
        return tuple(dict.fromkeys(["importance"] * (len(thorough) < len(self.rows)) + thorough))

    def reliable(self, numbers: Integers) -> Flags:
        doubted = [number for number, evidence in self._evidences.items() if not evidence.reliable]
        return ~self.is_rough(self.rows[numbers]) & ~np.isin(numbers, doubted)

    def draws(self, numbers: Integers, counts: Integers) -> list[Floats]:
        """So many flat vectors from each of these models' posteriors."""
        rows, masks, found = self.rows[numbers], self._masks[numbers], {}
        for i in np.flatnonzero(rows["thorough"]).tolist():
            x = self._flat_draws(masks[i], self._evidences[int(numbers[i])])
            found[i] = np.resize(self.rng.permutation(x), (counts[i], x.shape[1]))
        if self._quick and (rest := np.flatnonzero(~rows["thorough"])).size:
            short = _EFFECTIVE_FOR_A_DRAW * counts[rest] / np.maximum(rows["ess"][rest], 1)
            levels = rows["level"][rest] + np.clip(np.ceil(np.log(short) / np.log(4)), 0, 3).astype(int)
            own = self._quick.draws(masks[rest], np.minimum(levels, self._top_level), counts[rest], self.rng)
            found |= dict(zip(rest.tolist(), own, strict=True))
        return [found[i] for i in range(len(numbers))]
