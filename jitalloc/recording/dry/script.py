"""A dry run of a whole script."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType

from jitalloc.errors import ArgumentError, JitallocError
from jitalloc.recording.dry.log import Log, StopScript, world_of
from jitalloc.recording.dry.pacing.rewrite import compile_script
from jitalloc.recording.dry.patches import Patches
from jitalloc.recording.dry.run import DryRun, named_dry_run
from jitalloc.recording.recorder import import_torch
from jitalloc.support.arguments import whole_number
from jitalloc.units import Size


def run_script(
    path: str,
    arguments: Sequence[str],
    steps: int | None,
    workspace: Size | None,
    card: str | None = None,
    gpus: int | None = None,
    rank: int = 0,
    prepare: Callable[[Patches, Log], None] | None = None,
) -> DryRun:
    """Run a script as `python` would, until it ends or has taken that many optimizer steps.

    With no `steps`, loops that only repeat themselves are cut short. If the script fails, the
    trace so far is returned, and its origin's `coverage` says why it ended. Raises only if the
    script fails before it has put anything on the GPU. `prepare` runs just before the script.
    """
    steps = None if steps is None else whole_number(steps, "steps", 1)
    import_torch("dry_run")
    from jitalloc.recording.dry.pacing.pace import Pace

    log, run = Log(world_of(gpus, rank)), None
    pace = Pace(log, steps)
    try:
        with (
            named_dry_run(f"dry run of {os.path.basename(path)}", workspace, card, log) as run,
            _as_main(path, arguments) as main,
            pace.following(sys.path[0]),
            Patches() as patches,
        ):
            if prepare:
                prepare(patches, log)
            exec(compile_script(path), vars(main))
    except (Exception, SystemExit, StopScript) as error:
        if run is None:
            raise
        coverage = run.trace.origin.coverage
        if coverage and coverage.crash and not run.trace.size.any():
            if isinstance(error, JitallocError):
                raise
            raise ArgumentError(coverage.crash) from error
    origin = run.trace.origin
    coverage = origin.coverage and replace(origin.coverage, command=(path, *arguments))
    run.trace.origin = replace(origin, coverage=coverage and pace.completed(coverage))
    return run


@contextlib.contextmanager
def _as_main(path: str, arguments: Sequence[str]) -> Iterator[ModuleType]:
    saved, folder = (sys.argv, sys.path, sys.modules["__main__"]), os.getcwd()
    sys.argv, sys.path = [path, *arguments], [os.path.dirname(os.path.realpath(path)), *sys.path]
    sys.modules["__main__"] = main = ModuleType("__main__")
    main.__file__ = path
    try:
        yield main
    finally:
        sys.argv, sys.path, sys.modules["__main__"] = saved
        os.chdir(folder)
