"""Replay one trace under several policies."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from typing import Any

import jitalloc as ja
from jitalloc.cli import inputs, options
from jitalloc.policies.pairs import parse_pairs
from jitalloc.support.text import Answer, Reply, Section, Table
from jitalloc.units import format_size, parse_size
from jitalloc.cli.commands import sweep


def add_arguments(parser: ArgumentParser) -> None:
    sweep.add_arguments(parser, count=None)


def run(arguments: Namespace) -> Answer:
    return sweep.run(Namespace(**vars(arguments) | {"file": [arguments.file]}))
