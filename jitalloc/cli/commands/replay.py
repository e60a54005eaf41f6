"""Replay a trace through an allocator."""

from argparse import ArgumentParser, Namespace

import jitalloc as ja
from jitalloc.cli import inputs, options
from jitalloc.support.text import Answer


def add_arguments(parser: ArgumentParser) -> None:
    options.question(parser)
    parser.add_argument(
        "--check", action="store_true", help="stop at the first event that corrupts the heap"
    )
    parser.add_argument("--means", action="store_true", help="also give the mean levels")


def run(arguments: Namespace) -> Answer:
    return ja.simulate(
        *inputs.trace_and_policy(arguments),
        arguments.capacity,
        start=arguments.start,
        measure="means" if arguments.means else None,
        check=arguments.check,
    )
