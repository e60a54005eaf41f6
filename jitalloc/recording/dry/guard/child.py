"""A dry run of a script in a process of its own, which the kernel keeps from changing files."""

import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from importlib import _bootstrap
from pathlib import Path
from typing import Any, NoReturn

from jitalloc.errors import FileError, JitallocError, StateError
from jitalloc.recording.dry.guard import landlock
from jitalloc.recording.dry.guard.linker import LIBC
from jitalloc.recording.dry.guard.session import (
    download_caches,
    guard_files,
    scratch_folder,
    use_for_temporary_files,
)
from jitalloc.recording.dry.log import Log
from jitalloc.recording.dry.patches import Patches
from jitalloc.recording.dry.remedies.edits import Edit, ScriptSurvey
from jitalloc.recording.dry.script import run_script
from jitalloc.recording.recorder import import_torch
from jitalloc.support.garbage import collect_as_usual, no_collections
from jitalloc.traces.origin import Frame
from jitalloc.traces.stacks import is_own
from jitalloc.traces.trace import Trace

_OUTPUT, _ERRORS = 1, 2
_PR_SET_PDEATHSIG = 1


Edited = tuple[Sequence[Edit], ScriptSurvey]
"""The arguments of `Editing`."""


def trace_script(
    path: str, arguments: Sequence[str], meanwhile: Callable[[], object] = int, **options: Any
) -> Trace:
    """The trace of `run_script` with these arguments, which runs in a `Child`."""
    with Child(path, arguments, options) as child:
        meanwhile()
        return child.outcome()[0]


class Child(ExitStack):
    """Runs a script in a forked process, which is killed if the `with` block ends first.

    The script leaves nothing behind in this process. All that it prints goes to standard error, or
    nowhere if it is `edited`. Do not use Polars here first: it hangs in a fork.
    """

    def __init__(
        self,
        path: str,
        arguments: Sequence[str],
        options: dict[str, Any],
        edited: Edited | None = None,
    ) -> None:
        super().__init__()
        if not os.path.isfile(path):
            raise FileError(f"{path} is not a file")
        self._path = path
        self._status: int | None = None
        if edited:  # once, and not in each of many children
            _import_torch()
        with ExitStack() as folders:
            self._answer = Path(folders.enter_context(scratch_folder()), "answer")
            caches = folders.enter_context(download_caches())
            _flush()
            if not (child := os.fork()):
                _run_and_exit(self._answer, caches, path, arguments, options, edited)
            self._child = child
            self.enter_context(folders.pop_all())
        self.callback(self._kill)

    def has_ended(self, waiting: int = os.WNOHANG) -> bool:
        if self._status is None and (ended := os.waitpid(self._child, waiting))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status is not None

    def outcome(self) -> tuple[Trace, ScriptSurvey]:
        """Waits. Raises what `run_script` does, and `StateError` if the child gives no answer."""
        self.has_ended(waiting=0)
        if (status := self._status) or not self._answer.stat().st_size:
            how = signal.strsignal(-status) if status and status < 0 else f"status {status}"
            raise StateError(f"the dry run of {self._path} ended with no answer ({how})")
        outcome = pickle.loads(self._answer.read_bytes())
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _kill(self) -> None:
        if self._status is None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._child, signal.SIGKILL)
                os.waitpid(self._child, 0)


def _run_and_exit(
    answer: Path,
    caches: list[str],
    path: str,
    arguments: Sequence[str],
    options: dict[str, Any],
    edited: Edited | None,
) -> NoReturn:
    """The guard is never lifted, so the script's threads and exit handlers get no chance."""
    status, process = 1, os.getpid()
    try:
        LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if edited:
            os.dup2(os.open(os.devnull, os.O_WRONLY), _ERRORS)
            sys.stderr = open(_ERRORS, "w", closefd=False)  # noqa: SIM115
        os.dup2(_ERRORS, _OUTPUT)
        sys.stdout = sys.stderr
        descriptor, patches = os.open(answer, os.O_WRONLY | os.O_CREAT, 0o600), Patches()
        outcome: tuple[Trace, ScriptSurvey] | BaseException
        try:
            with no_collections():
                _import_torch().set_num_threads(1)  # OpenMP would wait for the parent's threads
                gc.freeze()  # or the next collection would visit all that was imported
            use_for_temporary_files(patches, str(answer.parent))
            patches.enter_context(guard_files())
            if landlock.is_available():
                landlock.confine([str(answer.parent), *caches])
            outcome = _run(path, arguments, options, edited)
        except (JitallocError, KeyboardInterrupt) as error:
            outcome = error
        if os.getpid() == process:  # and not one that the script has forked
            with open(descriptor, "wb") as file:
                pickle.dump(outcome, file)
        for worker in multiprocessing.active_children():
            worker.kill()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(status)


def _run(
    path: str, arguments: Sequence[str], options: dict[str, Any], edited: Edited | None
) -> tuple[Trace, ScriptSurvey]:
    from jitalloc.recording.dry.remedies.editing import Editing

    editing = edited and Editing(*edited)

    def prepare(patches: Patches, log: Log) -> None:
        collect_as_usual()
        patches.wrap(_bootstrap, "_load_unlocked", functools.partial(_load_quickly, log))
        patches.callback(gc.disable)  # the process is about to end
        if editing:
            editing.install(patches, log)

    trace = run_script(path, arguments, **options, prepare=prepare).trace
    return trace, editing.survey() if editing else ScriptSurvey()


def _import_torch() -> Any:
    with no_collections():
        torch = import_torch("dry_run")
        importlib.import_module("jitalloc.recording.dry.imitation")
    return torch


def _load_quickly(log: Log, original: Any, spec: Any) -> Any:
    """Until the first GPU block, no collection that a library's import causes can free one."""
    is_library = not is_own(Frame(spec.origin or "", 0, ""))
    with no_collections() if is_library and log.is_empty else nullcontext():
        return original(spec)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
