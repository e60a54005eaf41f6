"""Runs Python in a process of its own."""

import os
import subprocess
import sys

from tests.conftest import ROOT


def environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in variables.items()}


def python(*arguments, cwd=None, status=0, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == status, done.stderr
    return done
