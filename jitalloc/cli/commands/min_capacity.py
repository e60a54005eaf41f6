"""Find the smallest device on which a trace runs."""

from argparse import ArgumentParser, Namespace

from jitalloc.cli import inputs, options
from jitalloc.support.text import Answer, Reply

ALIASES = ["min_capacity"]


def add_arguments(parser: ArgumentParser) -> None:
    options.file(parser, "+")
    options.policy(parser)


def run(arguments: Namespace) -> Answer:
    from jitalloc.answers.search.capacity import least_capacity
    from jitalloc.answers.search.caveats import about_trace
    from jitalloc.replay.question import ask

    question = ask(*inputs.trace_and_policy(arguments))
    found = least_capacity(question)
    notes = [note for note in about_trace(question) if note not in found.guarantee]
    policy = question.what_if(resized=True)
    data = {"policy": str(policy), "min_capacity": int(found), "notes": notes}
    return Reply(data | vars(found), f"{policy}: {found.guarantee}", *notes)
