"""A dry run of a whole script."""

import contextlib
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence

from jitalloc.errors import ArgumentError, FileError, JitallocError
from jitalloc.recording.dry.log import PACKAGE, Log
from jitalloc.recording.dry.run import DryRun, named_dry_run
from jitalloc.support.arguments import whole_number
from jitalloc.traces.origin import Frame
from jitalloc.traces.stacks import source_line
from jitalloc.units import Size


class _StopScript(BaseException):
    """Ends the script. It is not an `Exception`, so that the script's own handlers let it pass."""


def run_script(path: str, arguments: Sequence[str], steps: int, workspace: Size | None) -> DryRun:
    """Run a script as `python` would, until it ends or has taken that many optimizer steps."""
    steps = whole_number(steps, "steps", 1)
    if not os.path.isfile(path):
        raise FileError(f"{path} is not a file")

    def stop_when_done(log: Log) -> None:
        if log.step >= steps:
            log.note(f"The script was stopped after optimizer step {steps}.")
            log.closed = True
            raise _StopScript

    name = f"dry run of {os.path.basename(path)}"
    with named_dry_run(name, workspace, stop_when_done) as run, _as_main(path, arguments):
        try:
            runpy.run_path(path, run_name="__main__")
        except _StopScript:
            pass
        except SystemExit as error:
            if error.code:
                raise ArgumentError(f"{path} exited with {error.code!r}") from error
        except JitallocError:
            raise
        except Exception as error:
            place = path if isinstance(error, SyntaxError) else _line_of(error)
            raise ArgumentError(f"{place} raised {type(error).__name__}: {error}") from error
    return run


def _line_of(error: Exception) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    stack = [Frame(each.filename, each.lineno or 0, each.name) for each in frames]
    return source_line(tuple(frame for frame in stack if not frame.filename.startswith(PACKAGE)))


@contextlib.contextmanager
def _as_main(path: str, arguments: Sequence[str]) -> Iterator[None]:
    saved, folder = (sys.argv, sys.path), os.getcwd()
    sys.argv, sys.path = [path, *arguments], [os.path.dirname(os.path.realpath(path)), *sys.path]
    try:
        yield
    finally:
        sys.argv, sys.path = saved
        os.chdir(folder)
