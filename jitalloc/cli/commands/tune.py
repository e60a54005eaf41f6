"""Search an allocator's settings for those that need the least memory."""

from argparse import ArgumentParser, Namespace

import jitalloc as ja
from jitalloc.cli import inputs, options
from jitalloc.support.text import Answer


def add_arguments(parser: ArgumentParser) -> None:
    options.file(parser)
    options.policy(parser)
    options.capacity(parser)


def run(arguments: Namespace) -> Answer:
    return ja.tune(*inputs.trace_and_policy(arguments), arguments.capacity)
