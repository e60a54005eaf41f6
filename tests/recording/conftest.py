import pytest

from tests.conftest import need
from tests.traces.pytorch import import_torch


@pytest.fixture
def torch():
    return import_torch()


@pytest.fixture
def transformers(torch):
    return need("transformers")
