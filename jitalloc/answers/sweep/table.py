"""A sweep's rows, which it merges into its file as they finish."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from jitalloc.answers.sweep.columns import FIGURES, is_measure
from jitalloc.answers.sweep.storage import Row, as_table, locked, read_rows, write_rows
from jitalloc.errors import ArgumentError
from jitalloc.files.output import path_of

_SAVE_SHARE = 0.05
"""Each save rewrites the whole file. Saves are spaced to take at most this share of the time."""

RowId = tuple[str, str, int | None]
"""A row's `run`, `trace` and `seed`. Two traces with the same events share a run, but not a row."""


class SweepTable:
    def __init__(self, output: str | os.PathLike[str] | None, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._path = None if output is None else path_of(output)
        self._rows: dict[RowId, Row] = {}
        self._next_save = 0.0
        if self._path is not None and not self._path.lower().endswith((".csv", ".parquet")):
            raise ArgumentError(f"cannot write {output}: the name must end in .parquet or .csv")
        saved = self._save()  # a file that cannot be written is refused before any work is done
        self._finished = {row["run"]: row for row in saved if row["error"] is None}

    def finished(self, run: str) -> dict[str, Any]:
        """The figures that the file had for this run; empty if it had none, or an error."""
        row = self._finished.get(run, {})
        return {k: v for k, v in row.items() if (k in FIGURES or is_measure(k)) and v is not None}

    def add(self, labels: Mapping[str, Any], run: str, figures: Mapping[str, Any]) -> None:
        row = {**dict.fromkeys(FIGURES), **labels, **figures, "run": run}
        self._rows[_id_of(row)] = row
        if time.monotonic() >= self._next_save:
            self._save()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Save at the end of the block, however it ends."""
        try:
            yield
        finally:
            self._save()

    def select(self, ids: list[RowId]) -> pa.Table:
        return as_table([self._rows[id] for id in ids])

    def _save(self) -> list[Row]:
        """Return all the file's rows. It is read each time, since another sweep may add some."""
        if self._path is None:
            return []
        began = time.monotonic()
        with locked(self._path):
            try:
                rows = read_rows(self._path)
            except ArgumentError:
                if not self._overwrite:
                    raise
                rows = []
            new = dict(self._rows)
            for row in rows:
                ours = new.pop(_id_of(row), None)
                if ours and (ours["error"] is None or row["error"] is not None):
                    row.update(ours)
            rows += new.values()
            write_rows(self._path, rows)
        self._next_save = began + (time.monotonic() - began) / _SAVE_SHARE
        return rows


def _id_of(row: Row) -> RowId:
    return row["run"], row["trace"], row.get("seed")
