"""Tells whether TensorFlow or JAX wrote a log of the BFC allocator, which they share."""

import re

_PATHS = {
    "jax": ("external/xla/", "external/xla+/", "external/tsl/", "external/org_tensorflow/"),
    "tensorflow": ("local_xla/", "local_tsl/", "tensorflow/core/", "tensorflow/tsl/"),
}
"""Where each framework's build keeps the allocator. JAX's oldest path contains TensorFlow's."""
_WORDS = {
    "jax": re.compile(r"jaxlib\.|JaxRuntimeError|jax\._src"),
    "tensorflow": re.compile(r"OOM when allocating tensor|requested by op \w|bfc_cpu_allocator"),
}


class Signs:
    """Collects what the lines of a log show about its framework."""

    def __init__(self) -> None:
        self._by_path: set[str] = set()
        self._by_words: set[str] = set()

    def take(self, line: str) -> None:
        folder, found, _ = line.partition("bfc_allocator.cc:")
        for framework, paths in _PATHS.items() if found and "/" in folder else ():
            if any(path in folder for path in paths):
                self._by_path.add(framework)
                return
        self._by_words.update(name for name, words in _WORDS.items() if words.search(line))

    @property
    def framework(self) -> str:
        """`"jax"`, `"tensorflow"`, or empty if the lines show neither or both.

        The allocator's own source path decides. Newer versions print no path, so other words
        count then.
        """
        shown = self._by_path or self._by_words
        return min(shown) if len(shown) == 1 else ""
