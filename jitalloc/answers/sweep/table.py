"""A sweep's rows, which it merges into its file as they finish."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from jitalloc.answers.sweep import FIGURES, PERCENT, is_measure
from jitalloc.answers.sweep.storage import Row, as_table, locked, read_rows, write_rows
from jitalloc.errors import ArgumentError
from jitalloc.files.output import path_of

_PERIOD = 0.5
"""The least seconds between saves."""
_SAVE_SHARE = 0.1
"""Each save rewrites the whole file. Saves are spaced to take at most this share of the time."""

RowId = tuple[str, str, int | None, str]
"""A row's `run`, `trace`, `seed` and percentage. Two traces with the same events share a run, but
not a row."""


class SweepTable:
    def __init__(self, output: str | os.PathLike[str] | None, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._path = None if output is None else path_of(output)
        self._rows: dict[RowId, Row] = {}
        self._changed = False
        if self._path is not None and not self._path.lower().endswith((".csv", ".parquet")):
            raise ArgumentError(f"cannot write {output}: the name must end in .parquet or .csv")
        saved = self._save()  # a file that cannot be written is refused before any work is done
        self._finished = {row["run"]: row for row in saved if row["error"] is None}

    def finished(self, run: str) -> dict[str, Any]:
        """The figures that the file had for this run; empty if it had none, or an error."""
        row = self._finished.get(run, {})
        return {k: v for k, v in row.items() if (k in FIGURES or is_measure(k)) and v is not None}

    def add(self, labels: Mapping[str, Any], run: str, figures: Mapping[str, Any]) -> None:
        """Any thread may call this. It waits for no file."""
        row = {**dict.fromkeys(FIGURES), **labels, **figures, "run": run}
        if self._rows.get(key := _id_of(row)) != row:
            self._rows[key] = row
            self._changed = True

    @contextlib.contextmanager
    def saving(self) -> Iterator[Callable[[], None]]:
        """Save rows during the block, whatever this thread does, and at its end however it ends.

        Gives a function that raises the error of a save that has failed.
        """
        done, failed = threading.Event(), list[Exception]()

        def save_repeatedly() -> None:
            cost = 0.0
            while not failed and not done.wait(max(_PERIOD, cost / _SAVE_SHARE)):
                began = time.thread_time()
                try:
                    if self._changed:
                        self._save()
                except Exception as error:
                    failed.append(error)
                cost = time.thread_time() - began

        def check() -> None:
            if failed:
                raise failed[0]

        saver = threading.Thread(target=save_repeatedly)
        saver.start()
        try:
            yield check
        finally:
            done.set()
            saver.join()
            self._save()

    def select(self, runs: Iterable[tuple[Mapping[str, Any], str]]) -> pa.Table:
        """The rows that were added with these labels and runs."""
        return as_table([self._rows[_id_of({**labels, "run": run})] for labels, run in runs])

    def _save(self) -> list[Row]:
        """Return all the file's rows. It is read each time, since another sweep may add some."""
        if self._path is None:
            return []
        self._changed = False
        with locked(self._path):
            try:
                rows = read_rows(self._path)
            except ArgumentError:
                if not self._overwrite:
                    raise
                rows = []
            by_id = {_id_of(row): row for row in reversed(rows)}
            for new in self._rows.copy().values():
                if (row := by_id.get(_id_of(new))) is None:
                    rows.append(by_id.setdefault(_id_of(new), dict(new)))
                elif new["error"] is None or row["error"] is not None:
                    row.update(new)
            write_rows(self._path, rows)
        return rows


def _id_of(row: Row) -> RowId:
    return row["run"], row["trace"], row.get("seed"), str(row.get(PERCENT))  # text in a CSV file
