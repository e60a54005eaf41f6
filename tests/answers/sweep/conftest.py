import pytest

from jitalloc.answers.sweep.identity import Job


@pytest.fixture
def no_batches(monkeypatch):
    """Each run goes through `jobs.run_job`, as a long one does."""
    monkeypatch.setattr(Job, "is_plain", False)
