import gc
import importlib.util
import os
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

ROOT = Path(__file__).resolve().parent.parent
# One compile cache for the workers, their child processes and any installed copy of the package.
os.environ.setdefault("NUMBA_CACHE_DIR", str(ROOT / "build" / "compiled"))


def absent(reason):
    """Skip a test for want of something that CI must have."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def need(module):
    """An optional library, which CI must have."""
    if importlib.util.find_spec(module) is None:
        absent(f"{module} is not installed")
    return importlib.import_module(module)


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's recordings, which the project may not ship."""
    folder = Path(os.environ.get("JITALLOC_DATA", ROOT.parent / "shared"))
    if not (folder / "traces").is_dir():
        absent("third-party recordings are absent: set JITALLOC_DATA to their folder")
    return folder


@pytest.fixture(scope="module", autouse=True)
def older_objects_are_frozen():
    """Each dry run and each full collection would otherwise visit a million imported objects.

    A dry run unfreezes them, so that is turned off. The fixture gives the real `gc.unfreeze`.
    """
    gc.collect()
    gc.freeze()
    unfreeze = gc.unfreeze
    with mock.patch.object(gc, "unfreeze"):
        yield unfreeze


@pytest.fixture(autouse=True)
def the_environment_is_restored():
    """Dask sets MALLOC_TRIM_THRESHOLD_, which would change the real malloc in later tests."""
    with mock.patch.dict(os.environ):
        yield


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config, specs):
    """Before the workers of a whole run start. Chosen tests compile only what they use."""
    if config.args_source is config.ArgsSource.TESTPATHS and not config.option.keyword:
        from tests.warming import warm

        for error in warm(len(specs)):
            config.get_terminal_writer().line(f"warming the compile cache failed: {error!r}")


def pytest_terminal_summary(terminalreporter):
    """A line for each reason to skip, where pytest would give one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")
