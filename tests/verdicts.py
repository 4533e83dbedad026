"""Tests name a problem by its code, and never by its wording."""

from contextlib import contextmanager

import pytest

import pymc_z as pz


def codes(result):
    """Of a result, or of a list of problems."""
    return {problem.code for problem in getattr(result, "problems", result)}


@contextmanager
def flagged(*expected):
    """The block must warn of a problem with one of these codes. Yields a list that then holds all of them."""
    problems = []
    with pytest.warns(pz.ReliabilityWarning) as caught:
        yield problems
    problems += [problem for entry in caught for problem in getattr(entry.message, "problems", ())]
    assert codes(problems) & set(expected), problems
