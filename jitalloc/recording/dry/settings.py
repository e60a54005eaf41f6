"""The settings that the environment and the program give PyTorch's allocator."""

import os

from jitalloc.errors import ArgumentError
from jitalloc.policies.registry import policy
from jitalloc.recording.dry.log import Log
from jitalloc.traces.origin import Recording

ALLOCATOR = "torch-caching"
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def conf_variable() -> str:
    """The variable whose settings PyTorch takes; empty if none is set."""
    return next(filter(os.environ.get, _VARIABLES), "")


def allocator_settings(log: Log) -> tuple[Recording | None, list[str]]:
    """The settings, and notes on them. A script may have set the environment itself."""
    name, settings, notes = ALLOCATOR, {}, []
    if variable := conf_variable():
        try:
            chosen = policy(ALLOCATOR, os.environ[variable])
            name, settings = chosen.name, dict(chosen.given)
            notes.append(f"The environment has {variable}={os.environ[variable]}.")
        except ArgumentError as error:
            notes.append(f"{variable} is set, and was ignored: {error}.")
    if log.fraction is not None and name == ALLOCATOR:
        settings["per_process_memory_fraction"] = log.fraction
    recording = Recording(name, settings, missing="addresses and segments")
    return recording if settings or name != ALLOCATOR else None, notes
