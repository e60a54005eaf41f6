"""Collects each figure beside its peer, and prints them all at the end of the run."""

import pytest

from tests.conftest import shared

__all__ = ["shared"]

LINES = []


@pytest.fixture
def report():
    def add(what, *, ours=None, peer=None, peer_name="", value=None, unit=""):
        if value is None:
            figure = (
                f"{ours:.3g} s against {peer:.3g} s for {peer_name}: "
                f"{ours / peer:.2f} times its time, {peer / ours:.2f} times its speed"
            )
        else:
            figure = f"{value:,.2f} {unit}" if isinstance(value, float) else f"{value} {unit}"
        LINES.append(f"{what}: {figure}")

    return add


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for line in LINES:
        terminalreporter.write_line(line)
