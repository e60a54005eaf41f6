"""Compiles several policies side by side. One process can compile only one function at a time."""

import contextlib
import subprocess
import sys
from collections.abc import Iterable, Iterator

from jitalloc.policies.policy import Policy

_HELPER = """
import sys
sys.path[:] = {path!r}
import jitalloc
for name in {names!r}:
    jitalloc.policy(name).compile()
"""


def compile_side_by_side(policies: Iterable[Policy], processes: int) -> Iterator[str]:
    """Put the built-in policies into the compile cache, if two or more of them are missing.

    Gives the names of those that this process has ready, one by one, while it compiles the rest.
    What another process fails to compile is compiled on first use.
    """
    built_in = {policy.name: policy for policy in policies if policy.model.is_built_in}
    if len(built_in) < 2 or not _can_help(processes):
        return
    missing = [name for name, policy in built_in.items() if policy.model.loop().awaits_cache(1)]
    own, *others = (missing[first::processes] for first in range(processes))
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        helpers = [_start(names, stack) for names in others if names]
        yield from (name for name in built_in if name not in missing and missing)
        for name in own:
            built_in[name].compile()
            yield name
        for helper in helpers:
            helper.wait()


@contextlib.contextmanager
def compiling_meanwhile(policy: Policy, processes: int) -> Iterator[None]:
    """If a built-in policy is not in the cache, another process compiles it during the block."""
    is_missing = policy.model.is_built_in and policy.model.loop().awaits_cache(1)
    with contextlib.ExitStack() as stack:
        helper = None
        with contextlib.suppress(OSError):
            helper = _start([policy.name], stack) if is_missing and _can_help(processes) else None
        yield
        if helper:
            helper.wait()


def _can_help(processes: int) -> bool:
    return processes > 1 and bool(sys.executable) and not getattr(sys, "frozen", False)


def _start(names: list[str], stack: contextlib.ExitStack) -> subprocess.Popen[bytes]:
    code, quiet = _HELPER.format(path=list(map(str, sys.path)), names=names), subprocess.DEVNULL
    helper = stack.enter_context(
        subprocess.Popen([sys.executable, "-c", code], stdin=quiet, stdout=quiet, stderr=quiet)
    )
    stack.callback(helper.kill)
    return helper
