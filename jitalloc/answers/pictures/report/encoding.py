"""How figures are written into the page."""

import base64
import json
import zlib
from typing import Any

import numpy as np

LONGEST_NAME = 300


def encoded(data: Any) -> str:
    """JSON in which nothing can end a script element or open a comment. Arrays become lists."""
    text = json.dumps(data, separators=(",", ":"), default=np.ndarray.tolist)
    return text.replace("<", "\\u003c")


def packed(data: Any) -> str:
    """JSON, deflated, in base64."""
    return base64.b64encode(zlib.compress(encoded(data).encode(), 3)).decode()


def deltas(column: np.ndarray) -> np.ndarray:
    """Each value less the one before it, which packs better for a column that changes slowly."""
    return np.diff(column, prepend=0)
