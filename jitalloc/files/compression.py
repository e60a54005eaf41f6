"""The compressions that a trace may come in, recognised by their first bytes."""

import importlib
import re
from collections.abc import Callable
from functools import partial
from typing import IO

Opener = Callable[[IO[bytes]], IO[bytes]]

_DESKTOP_FILES = re.compile(r"__MACOSX/|(?:^|/)(?:\.DS_Store|Thumbs\.db|desktop\.ini)$")
"""The files that macOS and Windows add to a folder or an archive."""


def _standard(module: str, packed: IO[bytes]) -> IO[bytes]:
    return importlib.import_module(module).open(packed)


def _arrow(codec: str, packed: IO[bytes]) -> IO[bytes]:
    import pyarrow as pa

    return pa.CompressedInputStream(packed, codec)


def _zip(packed: IO[bytes]) -> IO[bytes]:
    import zipfile

    archive = zipfile.ZipFile(packed)
    members = [
        m for m in archive.infolist() if not (m.is_dir() or _DESKTOP_FILES.search(m.filename))
    ]
    if len(members) != 1:
        raise NotOneFile(len(members))
    return archive.open(members[0])


class NotOneFile(Exception):
    """An archive that holds no file, or several."""


_OPENERS: dict[bytes, Opener] = {
    rb"\x1f\x8b": partial(_standard, "gzip"),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": partial(_standard, "bz2"),
    rb"\xfd7zXZ\0": partial(_standard, "lzma"),
    rb"\x28\xb5\x2f\xfd": partial(_arrow, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_arrow, "lz4"),
    rb"PK\x03\x04": _zip,
}


def unpacker(head: bytes) -> Opener | None:
    """What unpacks a file that starts with these bytes; None if it is not compressed."""
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None)
