import sys

import pytest

from tests.conftest import need


@pytest.fixture(scope="session")
def torch():
    return need("torch")


@pytest.fixture(scope="session")
def ml_dtypes():
    return need("ml_dtypes")


@pytest.fixture(scope="session")
def bindings():
    need("cuda")
    return need("cuda.bindings.driver")


@pytest.fixture
def driver(bindings, monkeypatch):
    """A fake CUDA driver with two devices of 64 MiB, in place of the real one."""
    from tests.memory.fake_driver import FakeDriver

    fake = FakeDriver()
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", fake)
    return fake
