"""Replaces functions under every name that modules have for them, and modules as they load."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping
from importlib import _bootstrap
from types import ModuleType
from typing import Any

from jitalloc.recording.dry.patches import Patches, identity

_ORIGINALS = ("posix", "_io", __name__)
"""The modules that keep the real functions."""
_HOLDERS = ("pathlib:_NormalAccessor", "glob:_StringGlobber")
"""Classes that hold functions of `os`, in Python 3.10 and 3.13."""
_CLOSERS = ("tempfile:_TemporaryFileCloser.close", "tempfile:_TemporaryFileCloser.cleanup")
"""Functions whose default argument is `os.unlink`."""

_wrappers: dict[str, Callable[..., Any]] = {}


class _Replacement:
    """Equal to a built-in function, and like it never bound as a method.

    A module that is imported during a dry run keeps it. It then serves each later run too.
    """

    def __init__(self, name: str, original: Any) -> None:
        functools.update_wrapper(self, original)
        self._name, self._original = name, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if wrapper := _wrappers.get(self._name):
            return wrapper(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def replace_everywhere(patches: Patches, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """Wrap the functions with names such as `os:remove`. A wrapper gets the original first."""
    _wrappers.update(wrappers)
    for name in wrappers:
        patches.callback(_wrappers.pop, name, None)
    found = {name: function for name in wrappers if (function := _find(name))}
    new = {
        identity(function): _Replacement(name, function)
        for name, function in found.items()
        if not isinstance(function, _Replacement)
    }
    for name, module in list(sys.modules.items()):
        if name not in _ORIGINALS and issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
            if new.keys().isdisjoint(map(identity, names.values())):
                continue
            for key in [key for key, value in list(names.items()) if identity(value) in new]:
                patches.callback(_put_back, names, key, names[key], new[identity(names[key])])
                names[key] = new[identity(names[key])]
    for holder in filter(None, map(_find, _HOLDERS)):
        for key in list(vars(holder)):
            if replacement := new.get(identity(getattr(holder, key))):
                patches.set(holder, key, replacement)
    for closer in filter(None, map(_find, _CLOSERS)):
        old = closer.__defaults__
        patches.callback(setattr, closer, "__defaults__", old)
        closer.__defaults__ = old and tuple(new.get(identity(each), each) for each in old)


def _put_back(names: dict[str, Any], key: str, original: Any, replacement: Any) -> None:
    if names.get(key) is replacement:
        names[key] = original


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def when_imported(patches: Patches, actions: Mapping[str, Callable[[Any], None]]) -> None:
    """Call each action with the module of its name: now if it is loaded, or else when it is."""

    def load(original: Any, spec: Any) -> Any:
        module = original(spec)
        if spec.name in actions:
            actions[spec.name](module)
        return module

    patches.wrap(_bootstrap, "_load_unlocked", load)
    for name, action in actions.items():
        if module := sys.modules.get(name):
            action(module)
