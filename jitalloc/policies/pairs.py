"""Settings as one line of text, in the syntax of `PYTORCH_CUDA_ALLOC_CONF`."""

import re
from collections.abc import Mapping
from typing import Any

from jitalloc.errors import ArgumentError

_VARIABLE = re.compile(
    r"""\s*(?:(?:export|set|setx)\s+|\$env:)?["']?PYTORCH_(?:[A-Z]{3,4}_)?ALLOC_CONF\s*=""", re.I
)
"""The start of a line that sets the variable, in a POSIX shell, cmd or PowerShell."""
_PAIR = re.compile(r"[\s,]*(\w+)\s*[:=]\s*(\[[^\]]*\]|[^,\s\[\]]+(?: +[a-zA-Z]+(?=\s*(?:,|$)))?)")


def parse_pairs(text: str) -> dict[str, str]:
    """Read `key:value,key:value`. `=` may stand for `:`, and a space for the comma."""
    if variable := _VARIABLE.match(text):
        text = text[variable.end() :]
    pairs, at, text = {}, 0, text.strip().removesuffix(";").strip("\"'")
    while match := _PAIR.match(text, at):
        pairs[match[1]], at = match[2], match.end()
    if rest := text[at:].strip(", \t\r\n"):
        raise ArgumentError(f"cannot read {rest!r} as settings: write key:value,key:value")
    return pairs


def format_pairs(values: Mapping[str, Any]) -> str:
    return ",".join(f"{name}:{value}" for name, value in values.items())
