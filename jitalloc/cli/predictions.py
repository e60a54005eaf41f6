"""The commands that predict a job which has not run."""

import sys
import warnings
from argparse import ArgumentParser, Namespace

import jitalloc as ja
from jitalloc.cli import inputs, options
from jitalloc.cli.options import command
from jitalloc.support.arguments import whole_number
from jitalloc.support.cards import card_to_imitate, parse_capacity
from jitalloc.support.text import Answer, Reply, Section, printable

_POLICY = "torch-caching"


def _script_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="SCRIPT", help="a Python script that uses CUDA; it is run")
    # With nargs="*", argparse before Python 3.13 refuses these after an option.
    passed = parser.add_argument(
        "passed", nargs="+", default=[], metavar="ARGUMENT", help="for the script, if any, after --"
    )
    passed.required = False
    parser.add_argument(
        "--gpus", type=int, metavar="N", help="run one rank of so many, as torchrun"
    )
    parser.add_argument("--card", help="the card to imitate (default: the one in --capacity)")


def _dry_run_arguments(parser: ArgumentParser) -> None:
    _script_arguments(parser)
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="stop after this many optimizer steps, and skip nothing",
    )
    parser.add_argument("--rank", type=int, default=0, metavar="R", help="that rank (default: 0)")
    parser.add_argument(
        "--workspace",
        metavar="SIZE",
        help="cuBLAS's workspace (default: the card's)",
    )
    options.policy(parser, default=_POLICY)
    options.capacity(parser)
    options.require_fit(parser)
    options.rows(parser)
    parser.add_argument("-o", "--output", help="also write the trace, as .parquet or .csv")
    options.force(parser)


@command(_dry_run_arguments)
def dry_run(arguments: Namespace) -> Answer:
    """Predict a PyTorch script's GPU memory, with no GPU."""
    from jitalloc.answers.explain.explanation import row_limits
    from jitalloc.formats.writing import check_trace_path
    from jitalloc.recording.dry.guard.child import trace_script

    inputs.refuse_input_as_output(arguments.output, [arguments.file])
    named_policy = inputs.named_policy(arguments)
    policy = inputs.with_settings(arguments, named_policy or ja.policy(_POLICY), trace=None)
    row_limits(arguments.rows)  # refuse bad options before the script runs
    if arguments.capacity is not None:
        parse_capacity(arguments.capacity)
    card = card_to_imitate(arguments.card, arguments.capacity)
    if arguments.output:
        check_trace_path(arguments.output, arguments.force)

    def load_the_engine() -> None:
        str(ja.explain(ja.workloads.training(100).load(), policy, "T4"))

    trace = trace_script(
        arguments.file,
        arguments.passed,
        load_the_engine,
        steps=arguments.steps,
        workspace=arguments.workspace,
        card=card.name,
        gpus=arguments.gpus,
        rank=arguments.rank,
    )
    if arguments.output:
        trace.write(arguments.output, overwrite=arguments.force)
    if (coverage := trace.origin.coverage) and arguments.rows != "all":
        sys.stderr.writelines(f"{printable(line)}\n" for line in coverage.traceback.splitlines())
    policy = inputs.with_settings(arguments, named_policy, trace)  # the script may choose another
    return ja.explain(trace, policy, arguments.capacity, rows=arguments.rows)


def _fit_arguments(parser: ArgumentParser) -> None:
    _script_arguments(parser)
    parser.add_argument(
        "--capacity",
        required=True,
        metavar="SIZE",
        help="a card such as T4, or a size such as 24GiB",
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="dry runs at a time (default: the cores)"
    )
    parser.epilog = (
        "Mark the script's batch with braces: jitalloc fit train.py --capacity T4 -- --size {16}"
    )


@command(_fit_arguments)
def fit(arguments: Namespace) -> Answer:
    """Find the changes with which a PyTorch script fits, each by a dry run."""
    options = {name: getattr(arguments, name) for name in ("gpus", "card", "workers")}
    return ja.fit(arguments.file, arguments.capacity, arguments.passed, **options)


def _scale_arguments(parser: ArgumentParser) -> None:
    options.file(parser, "+", takes_job=False)
    options.policy(parser)
    options.capacity(parser)
    parser.add_argument("--step", default=1, help="with --capacity, try only multiples of this")
    parser.add_argument("--most", metavar="N", help="with --capacity, try no size above this")
    parser.add_argument("--at", metavar="N", help="predict this size")
    parser.add_argument("-o", "--output", help="a .parquet or .csv file for the trace of --at")
    options.force(parser)
    parser.epilog = (
        "Give each file with its batch size or sequence length: "
        "jitalloc scale 128=small.pickle 256=larger.pickle --capacity 80GiB"
    )


@command(_scale_arguments)
def scale(arguments: Namespace) -> Answer:
    """Predict a job at another size from its recordings, and find the largest size that fits."""
    from jitalloc.answers.wording.searches import at_size, largest_size

    if arguments.output and not arguments.at:
        raise ja.ArgumentError("--output writes the trace of one size: give that size with --at")
    files, named = _files(arguments.file), inputs.named_policy(arguments)
    inputs.refuse_input_as_output(arguments.output, files.values())
    traces = {size: inputs.read(arguments, file) for size, file in files.items()}
    policy = inputs.with_settings(arguments, named, traces[max(traces)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the answer shows them
        job = ja.scale(traces)
    data, sections = job.to_dict(), job.sections()
    answers: list[Section] = []
    notes: list[str] = []
    if arguments.capacity:
        found = job.largest(arguments.capacity, policy, step=arguments.step, most=arguments.most)
        names = ("guarantee", "failing", "proven", "partial", "notes")
        data["largest"] = {"size": int(found)} | {name: getattr(found, name) for name in names}
        answers += largest_size(found.figures)
        notes += found.notes
    if arguments.at:
        trace = job.at(arguments.at)
        result = ja.simulate(trace, policy)
        data["at"] = result.to_dict()
        answers.append(at_size(arguments.at, data["at"]))
        notes += result.notes
    if not answers:
        notes.append("Give --capacity for the largest size that fits, or --at to predict one size.")
    if arguments.output:  # last, so that a refused option leaves no file
        trace.write(arguments.output, overwrite=arguments.force)
        answers.append(f"Wrote {arguments.output}")
    more_notes = [note for note in dict.fromkeys(notes) if note not in sections]
    return Reply(data, *answers, *sections, *more_notes)


def _files(pairs: list[str]) -> dict[int, str]:
    files: dict[int, str] = {}
    for pair in pairs:
        text, _, file = pair.partition("=")
        if not file:
            raise ja.ArgumentError(f"give each file with its size, such as 128={pair}")
        size = whole_number(text, f"the size of {file}", 1)
        if size in files:
            raise ja.ArgumentError(f"size {size} is given twice")
        files[size] = file
    return files
