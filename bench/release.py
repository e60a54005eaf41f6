"""Runs a function on the first release and on today's code, each in a process of its own."""

import contextlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.conftest import ROOT

RELEASE = "bbd5398"

_SERVE = """
import json, sys
steps = {name}(*json.loads(sys.argv[1]))
for _ in sys.stdin:
    print(json.dumps(next(steps)), flush=True)
"""


@contextlib.contextmanager
def released_code():
    """A temporary folder with the release's `jitalloc` package, taken from git."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "jitalloc"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


@contextlib.contextmanager
def running(folder, generator, *arguments):
    """Start a generator function on the `jitalloc` in a folder, and give its `next` as a function.

    Two such processes can take turns, so that a slow spell of the machine falls on both. The
    generator imports what it needs itself. Its arguments and values must suit JSON.
    """
    code = inspect.getsource(generator) + _SERVE.format(name=generator.__name__)
    command = [sys.executable, "-c", code, json.dumps(arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(folder)}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:

        def advance():
            print(file=process.stdin, flush=True)
            line = process.stdout.readline()
            assert line, f"{generator.__name__} failed in {folder}"
            return json.loads(line)

        yield advance


def in_turns_with_release(generator, *arguments, rounds):
    """That many values of a generator function from today's code, and as many from the release."""
    with (
        released_code() as folder,
        running(ROOT, generator, *arguments) as today,
        running(folder, generator, *arguments) as release,
    ):
        return tuple(zip(*[(today(), release()) for _ in range(rounds)], strict=True))
