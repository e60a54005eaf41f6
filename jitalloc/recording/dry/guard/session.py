"""Guards the files of a whole process, for the length of a block."""

import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from jitalloc.errors import StateError
from jitalloc.recording.dry.guard import linker, native_calls, uploads
from jitalloc.recording.dry.guard.leftovers import Leftovers, divert_open_files
from jitalloc.recording.dry.guard.overlay import Overlay, is_inside
from jitalloc.recording.dry.guard.programs import Programs
from jitalloc.recording.dry.guard.python_calls import CHANGED_ARGUMENTS, PythonCalls
from jitalloc.recording.dry.guard.replacements import replace_everywhere
from jitalloc.recording.dry.patches import Patches

_guards: list[tuple[PythonCalls, Programs]] = []
"""That of the outermost block in progress, which serves the blocks inside it too."""


@contextmanager
def guard_files() -> Iterator[None]:
    """Inside the block, changes to files go to a scratch folder, and nothing is uploaded.

    A change that cannot be redirected raises `StateError`, which the dry run's log remembers.
    """
    with Patches() as patches:
        if not _guards:
            _install(patches)
        yield


def _install(patches: Patches) -> None:
    if not linker.IS_SUPPORTED:
        raise StateError("a dry run can keep files from changing only on 64-bit x86 or Arm Linux")
    _add_permanent_hooks()
    scratch = patches.enter_context(scratch_folder())
    overlay = Overlay(scratch, patches.enter_context(download_caches()))
    patches.callback(overlay.close)
    patches.callback(_leave_scratch, scratch, os.getcwd())
    patches.set(sys, "dont_write_bytecode", True)
    use_for_temporary_files(patches, f"{scratch}/tmp")
    calls, programs, leftovers = PythonCalls(overlay), Programs(overlay), Leftovers()
    replace_everywhere(patches, calls.wrappers() | programs.wrappers() | leftovers.wrappers())
    patches.callback(_guards.clear)
    _guards.append((calls, programs))
    sys.meta_path.append(calls)
    patches.callback(lambda: sys.meta_path.remove(calls))
    divert_open_files(patches, overlay)
    patches.wrap(subprocess.Popen, "wait", programs.wait)
    late = patches.enter_context(Patches())  # those of later imports, which outlast the leftovers
    native_calls.install(late, overlay)
    uploads.install(late, scratch)
    leftovers.install(patches)


@functools.cache
def _add_permanent_hooks() -> None:
    """Python has no way to remove these, so they do nothing between runs."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in CHANGED_ARGUMENTS:
            for calls, _ in _guards:
                calls.audit(event, arguments)

    def after_fork() -> None:
        for _, programs in _guards:
            programs.after_fork()

    sys.addaudithook(audit)
    os.register_at_fork(after_in_child=after_fork)


@contextmanager
def scratch_folder() -> Iterator[str]:
    folder, owner = os.path.realpath(tempfile.mkdtemp(prefix="dry-")), os.getpid()
    try:
        yield folder
    finally:
        if os.getpid() == owner:
            for parent, names, _ in os.walk(folder):  # the job may have made some read-only
                for path in (Path(parent, name) for name in names):
                    if not path.is_symlink():
                        path.chmod(0o700)
            shutil.rmtree(folder, ignore_errors=True)


def _leave_scratch(scratch: str, start: str) -> None:
    if is_inside(os.getcwd(), scratch):
        os.chdir(start)


def use_for_temporary_files(patches: Patches, folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    patches.set_variable("TMPDIR", folder)
    patches.set(tempfile, "tempdir", folder)
    settings = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    patches.enter_context(mock.patch.dict(settings, tempdir=folder))


@contextmanager
def download_caches() -> Iterator[list[str]]:
    """The folders in which downloads are kept. They exist until the block ends."""
    get = os.environ.get
    cache = get("XDG_CACHE_HOME", "~/.cache")
    hugging_face = get("HF_HOME", f"{cache}/huggingface")
    named = (
        get("HF_HUB_CACHE", get("HUGGINGFACE_HUB_CACHE", f"{hugging_face}/hub")),
        get("HF_MODULES_CACHE", f"{hugging_face}/modules"),
        f"{get('TORCH_HOME', f'{cache}/torch')}/hub",
    )
    folders = [Path(os.path.realpath(os.path.expanduser(each))) for each in named]
    folders = [folder for folder in folders if not Path.cwd().is_relative_to(folder)]
    paths = {path for folder in folders for path in (folder, *folder.parents)}
    missing = sorted(path for path in paths if not os.path.exists(path))
    for path in missing:
        with suppress(OSError):
            path.mkdir()
    try:
        yield [str(folder) for folder in folders if os.path.isdir(folder)]
    finally:
        for path in reversed(missing):
            with suppress(OSError):  # it holds a download
                path.rmdir()
