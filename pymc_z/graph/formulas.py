"""What a model that came from a Bambi formula remembers of it."""

import json
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import pymc as pm

_RECORD = "__formula__"


class FormulaTerm(NamedTuple):
    """Fixing the free ``variable`` at 0 removes the term. It belongs only beside the terms it ``needs``."""

    name: str
    variable: str
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Formula:
    """Plain data, under the names of the model's variables."""

    terms: list[FormulaTerm] = field(default_factory=list)
    centred: dict[str, str] = field(default_factory=dict)
    """For each intercept that Bambi uncentres, the free variable that is the centred one."""
    means: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each of those, its coefficients' predictors' means. Unknown without the `bambi.Model`."""
    offsets: dict[str, list[str]] = field(default_factory=dict)
    """For each offset of a non-centred term: the term, and its scale."""
    hidden: list[str] = field(default_factory=list)
    """The variables that Bambi leaves out of a trace."""
    priors: dict[str, Any] = field(default_factory=dict)
    """What a comparison must know of the priors."""
    notes: list[str] = field(default_factory=list)


def remember(model: pm.Model, formula: Formula) -> None:
    """As the label of an unused dim, since coords are all that PyMC's copies of a model keep beside it."""
    model.add_coord(_RECORD, [json.dumps(asdict(formula))])


def formula_of(model: pm.Model | None) -> Formula | None:
    """Of the PyMC twin of a Bambi model, or of any copy of that."""
    labels = model.coords.get(_RECORD) if model else None
    return _parsed(labels[0]) if labels else None


@lru_cache(maxsize=32)
def _parsed(text: str) -> Formula:
    values = json.loads(text)
    terms = [FormulaTerm(name, variable, tuple(needs)) for name, variable, needs in values.pop("terms")]
    return Formula(terms, **values)


def terms_of(model: pm.Model) -> list[FormulaTerm]:
    """The formula's common, group-specific and HSGP terms that are still free; none for other models.

    An interaction needs its main effects, and a group's slope the common slope and the group's intercept,
    where the formula has them.
    """
    formula, free = formula_of(model), {rv.name for rv in model.free_RVs}
    terms = [term for term in formula.terms if term.variable in free] if formula else []
    names = {term.name for term in terms}
    return [term._replace(needs=tuple(name for name in term.needs if name in names)) for term in terms]
