"""The tests that PyMC 5 runs by default make every public call."""

import ast
import inspect

import conftest

import pymc_z as pz


def names_in(nodes):
    return {n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "pz"}


def test_the_subset_calls_every_public_name():
    source = (conftest.TESTS / conftest.PYMC_5_ONLY).read_text(encoding="utf-8")
    assert not any(word in source for word in ("mark.slow", "skip", "xfail"))
    tests = [node for node in ast.parse(source).body if getattr(node, "name", "").startswith("test_")]
    nodes = [node for test in tests for node in ast.walk(test)]
    assert set(pz.__all__) - names_in(nodes) == set()
    functions = {name for name in pz.__all__ if inspect.isfunction(getattr(pz, name))}
    assert functions - names_in(node.func for node in nodes if isinstance(node, ast.Call)) == set()


def test_the_listed_paths_exist():
    paths = conftest.PYMC_5_SUBSET + conftest.LONGEST
    assert [path for path in paths if not (conftest.TESTS / path).exists()] == []
