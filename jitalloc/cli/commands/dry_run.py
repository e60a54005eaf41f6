"""Predict a PyTorch script's GPU memory, with no GPU."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

import jitalloc as ja
from jitalloc.cli import inputs, options
from jitalloc.support.cards import parse_capacity
from jitalloc.support.text import Answer


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="SCRIPT", help="a Python script that uses CUDA; it is run")
    # With nargs="*", argparse before Python 3.13 refuses these after an option.
    passed = parser.add_argument(
        "passed", nargs="+", default=[], metavar="ARGUMENT", help="for the script, if any, after --"
    )
    passed.required = False
    parser.add_argument(
        "--steps", type=int, default=3, metavar="N", help="optimizer steps to run (default: 3)"
    )
    parser.add_argument("--workspace", metavar="SIZE", help="cuBLAS's; 32MiB on an H100")
    options.policy(parser, default="torch-caching")
    options.capacity(parser)
    parser.add_argument(
        "--require-fit", action="store_true", help="exit with status 1 unless the job fits"
    )
    parser.add_argument("-o", "--output", "--out", help="also write the trace, as .parquet or .csv")
    options.force(parser)
    parser.set_defaults(target=None)


def run(arguments: Namespace) -> Answer:
    from jitalloc.recording.dry.script import run_script

    path = inputs.output_path(arguments)
    if arguments.capacity is not None:
        parse_capacity(arguments.capacity)  # refuse a bad one before the script runs
    with redirect_stdout(sys.stderr):  # standard output holds only the answer
        done = run_script(arguments.file, arguments.passed, arguments.steps, arguments.workspace)
    if path:
        done.trace.write(path, overwrite=arguments.force)
    return ja.explain(*inputs.trace_and_policy(arguments, done.trace), arguments.capacity)
