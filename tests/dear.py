"""Mark the dear cases of a parametrised test as slow."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def slow_but(cases, *quick):
    """``quick`` names the cases that stay quick."""
    names = [getattr(case, "__name__", case) for case in cases]
    assert set(quick) <= set(names)
    return [case if name in quick else slow(case) for case, name in zip(cases, names, strict=True)]
