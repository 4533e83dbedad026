"""`--second-stack` picks the tests that are worth repeating on another version of PyMC."""

# These read PyMC's graphs, which differ most between versions.
EVERY_CASE = {"test_agreement", "test_audit", "test_compiler", "test_wrappers"}
# These spend their time on arrays.
NO_CASE = {"test_cases", "test_search"}


def pytest_addoption(parser):
    parser.addoption("--second-stack", action="store_true", help="run about half of the tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--second-stack"):
        return
    chosen = {}
    for item in items:
        if item.path.stem not in NO_CASE and not item.get_closest_marker("slow"):
            name = item.name if item.path.stem in EVERY_CASE else item.originalname
            chosen.setdefault((item.path, name), item)
    kept = set(chosen.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = chosen.values()
