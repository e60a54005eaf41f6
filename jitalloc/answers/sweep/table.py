"""A sweep's rows, and the file that lets it resume."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from jitalloc.errors import ArgumentError
from jitalloc.files import spreadsheet
from jitalloc.files.output import path_of, replacing
from jitalloc.policies.policy import Policy

_COUNTS = (
    *("capacity", "lower_bound", "peak_requested", "peak_allocated", "peak_reserved"),
    *("failure_count", "first_failure", "system_calls", "retries", "events"),
)
SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("trace", "policy", "settings")]
    + [(name, pa.int64()) for name in _COUNTS]
    + [(f"{kind}_fragmentation", pa.float64()) for kind in ("internal", "external")]
    + [(name, pa.string()) for name in ("error", "run")]
)
"""`run` is a digest of the trace, policy and capacity, by which a finished row is recognised."""

_SAVE_SHARE = 0.05
"""The file is rewritten whole, but no more often than takes this share of the time."""


class SweepTable:
    def __init__(self, output: str | os.PathLike[str] | None) -> None:
        self._path = None if output is None else path_of(output)
        self._rows: dict[str, dict[str, Any]] = {}
        self._next_save = 0.0
        if self._path is None:
            return
        if not self._path.lower().endswith((".csv", ".parquet")):
            raise ArgumentError(f"cannot write {output}: the name must end in .parquet or .csv")
        if os.path.isfile(self._path) and os.path.getsize(self._path):
            self._rows = {row["run"]: row for row in _read(self._path)}
        self._save()  # a file that cannot be written is refused before any work is done

    def has(self, run: str) -> bool:
        return run in self._rows and self._rows[run]["error"] is None

    def add(
        self, trace: str, policy: Policy, capacity: int | None, run: str, figures: Mapping[str, Any]
    ) -> None:
        self._rows[run] = {name: figures.get(name) for name in SCHEMA.names} | {
            "trace": trace,
            "policy": policy.name,
            "settings": policy.conf,
            "capacity": capacity,
            "run": run,
        }
        if time.monotonic() >= self._next_save:
            self._save()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Save at the end of the block, however it ends."""
        try:
            yield
        finally:
            self._save()

    def select(self, runs: list[tuple[str, str]]) -> pa.Table:
        """The rows of these runs, each under its trace's present name."""
        rows = [self._rows[run] | {"trace": trace} for trace, run in runs]
        return pa.Table.from_pylist(rows, SCHEMA)

    def _save(self) -> None:
        if self._path is None:
            return
        began, rows = time.monotonic(), list(self._rows.values())
        with replacing(self._path) as file:
            if _is_csv(self._path):
                rows = _with_text(rows, spreadsheet.as_text)
                pyarrow.csv.write_csv(pa.Table.from_pylist(rows, SCHEMA), file)
            else:
                pyarrow.parquet.write_table(pa.Table.from_pylist(rows, SCHEMA), file)
        self._next_save = began + (time.monotonic() - began) / _SAVE_SHARE


def _is_csv(path: str) -> bool:
    return path.lower().endswith(".csv")


def _with_text(rows: list[dict[str, Any]], change: Callable[[str], str]) -> list[dict[str, Any]]:
    """The rows with each text cell changed."""
    return [{k: change(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows]


def _read(path: str) -> list[dict[str, Any]]:
    try:
        if _is_csv(path):
            convert = pyarrow.csv.ConvertOptions(column_types=SCHEMA)
            parse = pyarrow.csv.ParseOptions(newlines_in_values=True)
            table = pyarrow.csv.read_csv(path, parse_options=parse, convert_options=convert)
        else:
            table = pyarrow.parquet.read_table(path)
        if set(table.column_names) != set(SCHEMA.names):
            raise ValueError("it has other columns")
        rows = table.select(SCHEMA.names).cast(SCHEMA).to_pylist()
    except (pa.ArrowException, ValueError, OSError) as error:
        raise ArgumentError(
            f"{path} is not the output of a sweep, so it is kept: {error}"
        ) from None
    if _is_csv(path):
        rows = _with_text(rows, spreadsheet.from_text)
    return [row | {"error": row["error"] or None} for row in rows]
