"""Counts the instructions of replays under Valgrind's callgrind, which no noise can move."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jitalloc as ja
from bench.real import ROOT

Replay = tuple[ja.Trace, str, int | None]

# Valgrind cannot run AVX-512, so both the process that compiles and the one it runs leave it out.
_PLAIN_CPU = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "", "PYTHONPATH": str(ROOT)}


class Counts(NamedTuple):
    """For each event. Misses and mispredictions are those of callgrind's simple models."""

    instructions: float
    mispredictions: float
    cache_misses: float


def count(replays: list[Replay], simulate_cache: bool = False) -> list[Counts]:
    """What `simulate` as a whole costs on each trace, policy and capacity."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "replays").write_bytes(pickle.dumps(replays))
        child = [sys.executable, "-m", "bench.instructions", f"{folder}/replays"]
        valgrind = ["valgrind", "-q", "--tool=callgrind", "--smc-check=all-non-file"]
        valgrind += ["--branch-sim=yes", f"--cache-sim={'yes' if simulate_cache else 'no'}"]
        valgrind += ["--dump-before=getppid", f"--callgrind-out-file={folder}/counts"]
        for command in (child, valgrind + child):
            subprocess.run(command, env=os.environ | _PLAIN_CPU, check=True)
        return [
            _read(Path(folder, f"counts.{number}").read_text(), len(trace))
            for number, (trace, *_) in enumerate(replays, start=2)
        ]


def _read(dump: str, events: int) -> Counts:
    names, numbers = (re.findall(rf"^{key}: (.*)", dump, re.M)[0] for key in ("events", "summary"))
    totals = dict(zip(names.split(), map(int, numbers.split()), strict=False))
    kinds = (["Ir"], ["Bcm"], ["D1mr", "D1mw"])
    return Counts(*(sum(totals.get(name, 0) for name in kind) / events for kind in kinds))


if __name__ == "__main__":
    jobs = pickle.loads(Path(sys.argv[1]).read_bytes())
    for _, policy, _ in jobs:
        ja.simulate(ja.Trace(["alloc"], [1], [1]), policy)
    for job in jobs:
        os.getppid()  # callgrind writes its counts out at each of these
        ja.simulate(*job)
    os.getppid()
    os._exit(0)
