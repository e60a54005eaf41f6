"""Compiles what most tests need, once. Otherwise pytest's workers compile it side by side."""

import compileall
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jitalloc as ja
from jitalloc.policies import BUILT_IN_NAMES
from tests.formats.snapshot.writer import Job


def replay(policy):
    ja.policy(policy).compile()


def read_and_explain():
    ja.explain(Path(__file__).parent.parent / "examples" / "distilgpt2-adam.json.gz")


def search():
    snapshot = ja.read_trace(io.BytesIO(pickle.dumps(Job(seed=0).snapshot())))
    ja.sweep(snapshot, "torch-caching", range(10), workers=1)


def generate():
    for workload in (ja.workloads.training, ja.workloads.steady):
        workload(1000).load().summary()


def use_an_arena():
    ja.Arena("64MiB").empty(1, "int8")


def plan():
    ja.plan([0], [1], [1])


def warm(processes):
    """Fill the caches, and return the errors of the jobs that failed."""
    # Where PYTHONDONTWRITEBYTECODE is set, each child process would parse the package again.
    compileall.compile_dir(Path(ja.__file__).parent, quiet=2)
    replays = [partial(replay, name) for name in BUILT_IN_NAMES]
    jobs = [*replays, use_an_arena, read_and_explain, search, generate, plan]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(job) for job in jobs]
    return [future.exception() for future in futures if future.exception()]
