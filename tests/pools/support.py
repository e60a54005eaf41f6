"""What the tests of the pools share."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from jitalloc.pools import CachePool
from tests.conftest import ROOT

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
_KERNEL = [int(part) for part in re.findall(r"\d+", platform.release())[:2]]
mappable = pytest.mark.skipif(
    sys.platform != "linux" or _KERNEL < [5, 14], reason="needs Linux 5.14"
)


def ring(folder, count, size=1000, **options):
    """An allocated pool in which step n uses only the long-lived request n + 1."""
    pool = CachePool("ring", folder, **options)
    for step in range(count):
        pool.request(size, 0, count, [step], long_lived=True)
    pool.allocate()
    return pool


def fill(pool, count):
    """Set each byte of each request of a ring to its token."""
    for step in range(count):
        with pool.step(step):
            pool.get(step + 1)[:] = step + 1


def contents(pool, count):
    return [set(pool.get(token).tolist()) for token in range(1, count + 1)]


def open_files(folder, pid="self"):
    """The links in /proc to a process's open files in that folder, by the files' names."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            target = Path(os.readlink(link))
            if target.parent == folder:
                found[target.name.removesuffix(" (deleted)")] = link
    return found


def start_script(code, *arguments, under=()):
    """A new Python process that has this module's names, `np`, and those of the pools."""
    prelude = "from tests.pools.support import *; from jitalloc.pools import *; import numpy as np"
    code = f"{prelude}\nfrom jitalloc.errors import *\n{textwrap.dedent(code)}"
    command = [*under, sys.executable, "-c", code, *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


def run_script(code, *arguments, under=()):
    process = start_script(code, *arguments, under=under)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


@contextlib.contextmanager
def file_size_limit(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
