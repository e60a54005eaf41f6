"""The commands that replay a trace through an allocator."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from functools import partial
from typing import Any

import jitalloc as ja
from jitalloc.answers.sweep import is_measure
from jitalloc.cli import inputs, options
from jitalloc.cli.options import command
from jitalloc.policies.settings import parse_pairs
from jitalloc.support.arguments import is_folder
from jitalloc.support.text import Answer, Headline, Reply


def _replay_arguments(parser: ArgumentParser) -> None:
    options.question(parser)
    parser.add_argument(
        "--check", action="store_true", help="stop at the first event that corrupts the heap"
    )
    parser.add_argument("--means", action="store_true", help="also give the mean levels")


@command(_replay_arguments)
def replay(arguments: Namespace) -> Answer:
    """Replay a trace through an allocator."""
    from jitalloc.answers.simulate import of_every_run

    result = ja.simulate(
        *inputs.trace_and_policy(arguments),
        arguments.capacity,
        start=arguments.start,
        measure="means" if arguments.means else None,
        check=arguments.check,
    )
    return of_every_run(result, in_the_long_run=arguments.require_fit)


def _explain_arguments(parser: ArgumentParser) -> None:
    options.question(parser, "+")
    parser.add_argument(
        "--event", help="explain the state after this event; peak is that of live data"
    )
    options.rows(parser)


@command(_explain_arguments)
def explain(arguments: Namespace) -> Answer:
    """Say why a job ran out of memory, or where its memory went at the peak."""
    from jitalloc.answers.explain.reading import trace_or_message

    given = None
    if not (arguments.stream or inputs.is_job(arguments)):
        source = inputs.source(arguments.file[0])
        with inputs.compiling_while_reading(arguments):
            given = trace_or_message(source, inputs.device(arguments), arguments.rows)
    if isinstance(given, Answer):
        if arguments.device:
            raise ja.ArgumentError("--device chooses a device of a trace, and this is a message")
        return given
    chosen = {name: getattr(arguments, name) for name in ("start", "event", "rows")}
    return ja.explain(*inputs.trace_and_policy(arguments, given), arguments.capacity, **chosen)


def _report_arguments(parser: ArgumentParser) -> None:
    options.question(parser)
    options.output(parser, "the HTML file (default: jitalloc-report.html)")


@command(_report_arguments)
def report(arguments: Namespace) -> Answer:
    """Write the verdict, timeline, block map and best settings as one HTML file."""
    path = inputs.output_path(arguments) or "jitalloc-report.html"
    trace, policy = inputs.trace_and_policy(arguments)
    explanation = ja.report(
        trace, path, policy, arguments.capacity, start=arguments.start, overwrite=arguments.force
    )
    facts = {"output": path} | explanation.to_dict()
    return Reply(facts, Headline(explanation.headline), f"Wrote {path}")


def _tune_arguments(parser: ArgumentParser) -> None:
    options.file(parser, "+")
    options.policy(parser)
    options.capacity(parser)
    parser.add_argument(
        "--objective", default="capacity", help="what to make least: capacity, reserved or retries"
    )
    parser.add_argument(
        "--fixed", action="append", default=[], metavar="KEY", help="a setting to leave as it is"
    )


@command(_tune_arguments)
def tune(arguments: Namespace) -> Answer:
    """Search an allocator's settings and recommend a change if one matters."""
    chosen = {"objective": arguments.objective, "fixed": arguments.fixed}
    return ja.tune(*inputs.trace_and_policy(arguments), arguments.capacity, **chosen)


def _min_capacity_arguments(parser: ArgumentParser) -> None:
    options.file(parser, "+")
    options.policy(parser)


@command(_min_capacity_arguments)
def min_capacity(arguments: Namespace) -> Answer:
    """Find the smallest device on which a trace runs."""
    from jitalloc.answers.search.capacity import least_capacity
    from jitalloc.answers.search.caveats import caveats
    from jitalloc.answers.wording import searches
    from jitalloc.replay.question import ask

    question = ask(*inputs.trace_and_policy(arguments))
    found, policy = least_capacity(question), question.what_if(resized=True)
    notes = searches.caveats(caveats(question))
    data = {"policy": str(policy), "min_capacity": int(found), "notes": notes}
    data |= {name: getattr(found, name) for name in ("safe", "proven", "partial", "guarantee")}
    return Reply(data, *searches.least_capacity(found.finding, found.figures), *notes)


def _sweep_arguments(parser: ArgumentParser, count: str | None = "+") -> None:
    options.file(parser, count)
    options.policy(parser, "append", "six common ones and the trace's own; or all")
    options.capacity(parser, "append")
    parser.add_argument(
        "--measure",
        action="append",
        choices=("means", "free_blocks", "state", "min_capacity"),
        help="more columns; may be repeated",
    )
    parser.add_argument("--workers", type=int, help="threads (default: one for each core)")
    parser.add_argument("-o", "--output", help="a .parquet or .csv file to save to and resume from")
    options.force(parser)
    parser.epilog = (
        "Repeat --policy, --capacity, or --set with one key, to try each value. A capacity such as "
        "110% is a share of each trace's peak of live data."
    )


@command(_sweep_arguments)
def sweep(arguments: Namespace) -> Answer:
    """Replay traces under every combination of policies, settings and capacities."""
    from jitalloc.answers.wording.replays import of_sweep
    from jitalloc.replay.question import ask

    inputs.refuse_input_as_output(arguments.output, arguments.file)
    inputs.load_plugins(arguments)
    settings = defaultdict(list)
    for name, value in (pair for text in arguments.set for pair in parse_pairs(text).items()):
        settings[name].append(value)
    traces = _traces(arguments)
    how = {"settings": settings, "workers": arguments.workers, "output": arguments.output}
    how |= {"measure": arguments.measure, "overwrite": arguments.force}
    table = ja.sweep(traces, arguments.policy, arguments.capacity, **how)
    rows, given = table.to_pylist(), traces.values() if isinstance(traces, dict) else traces
    notes = {
        name: [*ask(trace).notes(), *trace.origin.remarks()]
        for name, trace in zip(dict.fromkeys(row["trace"] for row in rows), given, strict=True)
    }
    measured = list(filter(is_measure, table.column_names))
    return Reply({"runs": rows}, *of_sweep(rows, measured, notes))


def _traces(arguments: Namespace) -> Any:
    """A list; or a dict by name, for a folder or for all of a file's devices."""
    if arguments.device == "all" or any(map(is_folder, arguments.file)):
        return inputs.read_job(arguments)
    return [inputs.read(arguments, file) for file in arguments.file]


@command(partial(_sweep_arguments, count=None))
def compare(arguments: Namespace) -> Answer:
    """Replay one trace under several policies."""
    return sweep(Namespace(**vars(arguments) | {"file": [arguments.file]}))
