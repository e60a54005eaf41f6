"""Compares a policy with rows of decisions that a real allocator made."""

import csv
import gzip
import json

import jitalloc as ja


def load(path):
    """The rows, policy and capacity of a vector, given its JSON file."""
    about = json.loads(path.read_text())
    with gzip.open(path.with_suffix(".csv.gz"), "rt") as file:
        rows = list(csv.DictReader(file))
    return rows, ja.policy(about["allocator"], **about["settings"]), about["capacity"]


def first_difference(rows, policy, capacity):
    """The first row that the policy decides otherwise, in words; None if there is none."""
    numbers = {name: [int(row[name] or 0) for row in rows] for name in ("id", "size", "stream")}
    trace = ja.Trace([row["op"] for row in rows], **numbers)
    placements = ja.simulate(trace, policy, capacity, record=True).placements
    placements = {name: column.tolist() for name, column in placements.items()}
    for event, row in enumerate(rows):
        ours = {name: column[event] for name, column in placements.items()}
        if ours != {name: int(row[name] or -1) for name in ours}:
            return f"event {event}: expected {row}, got {ours}"
    return None
