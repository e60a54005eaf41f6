"""Machine code on disk: one file for each entry and signature, which starts with its own checksum.

Numba's own files are loaded unchecked, so a damaged one ends in a traceback or a segfault. Here a
file that is missing, damaged or unwritable costs one compilation and nothing else.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import caching, serialize

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class VerifiedCache(caching.NullCache):
    """Takes the place of a dispatcher's cache. The function's name must tell its code apart."""

    def __init__(self, function: FunctionType) -> None:
        """Raises `RuntimeError` if no folder for the cache is writable."""
        self._name = f"{function.__module__}.{function.__qualname__}"
        self._numba = caching.CompileResultCacheImpl(function)
        chosen = numba.config.CACHE_DIR
        self._folder = Path(self._numba.locator.get_cache_path())
        if chosen and self._folder.is_relative_to(chosen):
            self._folder = Path(chosen, "jitalloc")  # which all copies of the package can share

    def path(self, signature: Any, codegen: Any) -> Path:
        versions = sys.implementation.cache_tag, numba.__version__, np.__version__
        key = repr((self._name, str(signature), codegen.magic_tuple(), versions))
        stem = self._name.rpartition(".")[2]
        return self._folder / f"{stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        path = self.path(signature, context.codegen())
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != _checksum(path, payload):
            return None
        try:
            return self._numba.rebuild(context, pickle.loads(payload))
        except (ImportError, AttributeError):  # it names a module that this process does not have
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self._numba.check_cachable(compiled):
            return
        path = self.path(signature, compiled.codegen)
        payload = serialize.dumps(self._numba.reduce(compiled))
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as drafts:
                draft = Path(drafts, path.name)
                draft.write_bytes(_checksum(path, payload) + payload)
                os.replace(draft, path)


def _checksum(path: Path, payload: bytes) -> bytes:
    """It covers the name too, so that one entry's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + payload).digest()
