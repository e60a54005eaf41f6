"""Describe a trace with no allocator: its sizes, lifetimes and peak of live data."""

from argparse import ArgumentParser, Namespace

from jitalloc.cli import inputs, options
from jitalloc.support.text import Answer


def add_arguments(parser: ArgumentParser) -> None:
    options.file(parser, takes_job=False)


def run(arguments: Namespace) -> Answer:
    return inputs.read(arguments, arguments.file).summary()
