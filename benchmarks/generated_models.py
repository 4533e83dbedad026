"""Models of known log Z, drawn at random from 20 families. Tune on one half of 60, and report the other.

A family adds a `Member` to the model in context, and returns its log Z. Each family has three kinds, and each
half has one member of every kind.
"""

import zlib

import generated_applied
import generated_hard
import numpy as np
import pymc as pm
from generated_tools import Member

FAMILIES = {family.__name__: family for family in generated_applied.FAMILIES + generated_hard.FAMILIES}
HALVES = {
    half: [f"{family}.{number}" for number in numbers for family in FAMILIES]
    # A member that has led to a change is no longer unseen, and its place goes to a new one of its kind.
    for half, numbers in {"tuning": (0, 2, 4), "unseen": (25, 27, 29)}.items()
}


def build(name, smallest=False):
    """The model that a name such as "funnels.4" stands for, and its log Z."""
    family, number = name.split(".")
    rng, kind = np.random.default_rng([zlib.crc32(family.encode()), int(number)]), int(number) // 2 % 3
    with pm.Model() as model:
        log_z = FAMILIES[family](Member(rng, kind, 0.0 if smallest else (kind + rng.random()) / 3))
    return model, float(log_z)
