"""Replaces attributes of PyTorch for the length of a dry run."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

identity = object.__hash__
"""Like `id`, which is several times slower here since it calls the file guard's audit hook."""


class Patches(ExitStack):
    """Leaving it undoes every replacement."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(mock.patch.object(owner, name, value))

    def set_variable(self, name: str, value: str | None) -> None:
        """Set an environment variable, or with None remove it."""
        self.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a function by `wrapper`, which gets the original as its first argument.

        A module that imports the function during the run keeps the replacement afterwards, so the
        replacement then calls the original.
        """
        original, active = getattr(owner, name), [wrapper]
        self.callback(active.clear)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return active[0](original, *args, **kwargs) if active else original(*args, **kwargs)

        self.set(owner, name, replacement)

    def always_return(self, owner: Any, name: str, value: Any) -> None:
        """Replace a function by one that returns `value`."""
        self.wrap(owner, name, lambda *args, **kwargs: value)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
