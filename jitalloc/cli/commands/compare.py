"""Replay one trace under several policies."""

from argparse import ArgumentParser, Namespace

from jitalloc.cli.commands import sweep
from jitalloc.support.text import Answer


def add_arguments(parser: ArgumentParser) -> None:
    sweep.add_arguments(parser, count=None)


def run(arguments: Namespace) -> Answer:
    return sweep.run(Namespace(**vars(arguments) | {"file": [arguments.file]}))
