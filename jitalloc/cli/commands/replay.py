"""Replay a trace through an allocator."""

from argparse import ArgumentParser, Namespace

import jitalloc as ja
from jitalloc.cli import inputs, options
from jitalloc.support.text import Answer


def add_arguments(parser: ArgumentParser) -> None:
    options.question(parser)


def run(arguments: Namespace) -> Answer:
    return ja.simulate(
        *inputs.trace_and_policy(arguments), arguments.capacity, start=arguments.start
    )
