"""Account for every reserved byte at the first failure, or at the peak."""

from argparse import ArgumentParser, Namespace

import jitalloc as ja
from jitalloc.cli import inputs, options
from jitalloc.support.text import Answer


def add_arguments(parser: ArgumentParser) -> None:
    options.question(parser)
    parser.add_argument("--event", type=int, help="explain the state after this event")


def run(arguments: Namespace) -> Answer:
    when = {"start": arguments.start, "event": arguments.event}
    return ja.explain(*inputs.trace_and_policy(arguments), arguments.capacity, **when)
