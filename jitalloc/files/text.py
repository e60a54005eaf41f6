"""Decodes text, and evens out the ways in which it may have been saved."""

import re

from jitalloc.units import MiB

MAX_LINE = 4 * MiB


def decode(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def without_marks(text: str) -> str:
    """Text without colour codes, no-break spaces, or the byte-order marks of joined files."""
    text = text.replace("\xa0", " ").replace("\ufeff", "")
    return re.sub(r"\x1b\[[\d;]{0,40}m", "", text) if "\x1b" in text else text


def unix_lines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def has_long_line(data: bytes) -> bool:
    start = 0
    while len(data) - start > MAX_LINE:
        start = data.rfind(b"\n", start, start + MAX_LINE + 1) + 1
        if not start:
            return True
    return False
