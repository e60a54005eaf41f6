import pytest

from tests.traces.pytorch import import_torch


@pytest.fixture
def torch():
    return import_torch()
