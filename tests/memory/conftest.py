import importlib.util
import sys

import pytest

from tests.conftest import absent


def _need(module):
    if importlib.util.find_spec(module) is None:
        absent(f"{module} is not installed")
    return importlib.import_module(module)


@pytest.fixture(scope="session")
def torch():
    return _need("torch")


@pytest.fixture(scope="session")
def ml_dtypes():
    return _need("ml_dtypes")


@pytest.fixture(scope="session")
def bindings():
    _need("cuda")
    return _need("cuda.bindings.driver")


@pytest.fixture
def driver(bindings, monkeypatch):
    """A fake CUDA driver with two devices of 64 MiB, in place of the real one."""
    from tests.memory.fake_driver import FakeDriver

    fake = FakeDriver()
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", fake)
    return fake
