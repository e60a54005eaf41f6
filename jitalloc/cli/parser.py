"""The command line's grammar."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from jitalloc import __version__
from jitalloc.replay.question import STARTS
from jitalloc.cli import commands
from jitalloc.errors import ArgumentError
from jitalloc.policies.registry import MODELS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message} (see {self.prog} --help)")


def build_parser() -> argparse.ArgumentParser:
    about = "Why did a job run out of memory, and which allocator or setting fixes it?"
    parser = _Parser(prog="jitalloc", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jitalloc {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., Any], *options: Callable[..., Any], aliases: Any = ()) -> Any:
        name, text = run.__name__.replace("_", "-"), run.__doc__
        added = subparsers.add_parser(
            name, aliases=aliases, help=text, description=text, allow_abbrev=False
        )
        added.set_defaults(run=run)
        for option in options:
            option(added)
        added.add_argument("--json", action="store_true", help="print one JSON object")
        return added

    command(commands.replay, _file, _policy, _capacity, _start)
    explain = command(commands.explain, _file, _policy, _capacity, _start)
    explain.add_argument("--event", type=int, help="explain the state after this event")
    command(commands.min_capacity, _file, _policy, aliases=["min_capacity"])
    command(commands.tune, _file, _policy, _capacity)
    command(commands.compare, _file, _grid)
    command(commands.sweep, lambda added: _file(added, "+"), _grid)
    report = command(commands.report, _file, _policy, _capacity, _start)
    _output(report, "the HTML file (default: jitalloc-report.html)")
    plan = command(commands.plan, _file)
    _output(plan, "write the plan as MiniMalloc's CSV")
    plan.add_argument("--planner", help="basic, greedy or search")
    plan.add_argument("--time-limit", type=float, default=0, metavar="SECONDS", help="to search")
    plan.add_argument("--alignment", default=1, metavar="SIZE", help="of every offset")
    plan.add_argument("--capacity", metavar="SIZE", help="stop searching once the plan fits")
    _output(command(commands.convert, _file), "a .parquet, .csv or .csv.gz file")
    return parser


def _file(parser: Any, count: str | None = None) -> None:
    parser.add_argument("file", nargs=count, metavar="FILE", help="a trace; - is standard input")
    parser.add_argument("--device", help="such as 1, cuda:1 or cpu, if the file has several")
    parser.add_argument(
        "--stream", action="store_true", help="read a Parquet or CSV file a batch at a time"
    )


def _policy(parser: Any, action: str = "store", default: str = "the recorded one") -> None:
    names = f"{', '.join(MODELS)} (default: {default})"
    parser.add_argument("--policy", action=action, metavar="NAME", help=names)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting, or the text of PYTORCH_CUDA_ALLOC_CONF; may be repeated",
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE.py",
        help="run a Python file of yours that registers policies",
    )


def _capacity(parser: Any, action: str = "store") -> None:
    parser.add_argument("--capacity", action=action, metavar="SIZE", help="such as 24GiB")


def _start(parser: Any) -> None:
    parser.add_argument(
        "--start", choices=STARTS, default="auto", help="how to place the blocks that predate it"
    )


def _grid(parser: Any) -> None:
    _policy(parser, "append", "all")
    _capacity(parser, "append")
    parser.add_argument("--workers", type=int, help="threads (default: one for each core)")
    parser.add_argument("-o", "--output", help="a .parquet or .csv file to save to and resume from")
    parser.epilog = "Repeat --policy, --capacity, or --set with one key, to try each value."


def _output(parser: Any, text: str) -> None:
    parser.add_argument("target", nargs="?", metavar="OUTPUT", help=text)
    parser.add_argument("-o", "--output", "--out", help="the same, as an option")
