import signal
import subprocess
import sys

import pytest

import jitalloc as ja
from jitalloc.support import progress
from tests.processes import environment

ENDLESS = """
import jitalloc as ja
def chunks():
    for number, chunk in enumerate(ja.workloads.training(10**15)):
        if number == 3:
            print("running", flush=True)
        yield chunk
ja.{}(ja.Stream(chunks), "bfc")
"""


@pytest.mark.parametrize("answer", ["simulate", "sweep", "tune"])
def test_ctrl_c_stops_work_that_would_never_end(answer):
    command = [sys.executable, "-c", ENDLESS.format(answer)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, env=environment(), preexec_fn=restore, **pipes) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()


@pytest.mark.parametrize("place", ["terminal", "notebook", "pipe"])
def test_long_work_draws_a_bar_only_where_someone_is_watching(place, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", object())
    ja.simulate(ja.workloads.steady(8192))
    printed = capsys.readouterr()
    assert ("replaying" in printed.err and "%" in printed.err) == (place != "pipe")
    assert printed.out == ""
