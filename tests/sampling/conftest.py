import pytensor
import pytest


@pytest.fixture
def python_backend():
    """PyMC's own functions are not under test, and compiling them would take most of the time."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield
