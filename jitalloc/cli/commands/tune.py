"""Search an allocator's settings and recommend a change if one matters."""

from argparse import ArgumentParser, Namespace

import jitalloc as ja
from jitalloc.cli import inputs, options
from jitalloc.support.text import Answer


def add_arguments(parser: ArgumentParser) -> None:
    options.file(parser, "+")
    options.policy(parser)
    options.capacity(parser)
    parser.add_argument(
        "--objective", default="capacity", help="what to make least: capacity, reserved or retries"
    )
    parser.add_argument(
        "--fixed", action="append", default=[], metavar="KEY", help="a setting to leave as it is"
    )


def run(arguments: Namespace) -> Answer:
    chosen = {"objective": arguments.objective, "fixed": arguments.fixed}
    return ja.tune(*inputs.trace_and_policy(arguments), arguments.capacity, **chosen)
