"""The words of `min_capacity` and of the largest size, and the caveats of every search."""

from collections.abc import Mapping
from typing import Any

from jitalloc.answers.wording.notes import DOUBTS
from jitalloc.answers.wording.templates import say
from jitalloc.replay.evidence import NOTHING_RECORDED
from jitalloc.support.text import Headline

Figures = Mapping[str, Any]
Sentences = Mapping[str, tuple[str, ...]]
"""For each finding, a headline and then the sentences that support it."""

NO_NEED: Sentences = {
    "nothing recorded": (NOTHING_RECORDED,),
    "final state": (
        "The file has no history, only a final state, so it cannot show what the job needs.",
        "Placed afresh, its blocks alone take {need}.",
        "The allocator held {held}, so more may once have been needed.",
    ),
}
_RUNS_IN = "With {allocator}, {job} runs in {need}"
_EXACTLY = "That is {need:,} bytes, for a peak of {live} of live data."
_CAPACITY: Sentences = {
    **NO_NEED,
    "proven": (
        f"{_RUNS_IN}, and in no smaller capacity.",
        _EXACTLY,
        "A larger capacity is certain to work only from {certain} up.",
    ),
    "sampled": (
        f"{_RUNS_IN}, and fails in a byte less.",
        _EXACTLY,
        "Not every smaller capacity was tried.",
        "A larger capacity is certain to work only from {certain} up.",
    ),
    "reads capacity": (
        f"{_RUNS_IN}, and in no smaller capacity that was tried.",
        _EXACTLY,
        "These rules depend on the device's size, so a larger capacity is not certain to work.",
    ),
    "not pure": (
        "With {allocator}, {job} ran in {need}, and in no smaller capacity that was tried.",
        _EXACTLY,
        "Nothing is certain of any other capacity, since the policy may read the capacity. If it "
        "does not, register it with pure=True.",
    ),
}
_MARGIN = "This is a dry run: on a GPU the need may be up to {margin} higher or lower."
_ON_GPU = (
    "With {allocator}, {job} needs {safe}.",
    "That is {safe:,} bytes, for a peak of {live} of live data. From there up, every replay ran.",
    "One ran in as little as {close}, but sizes between the two are too close to call.",
)
_LARGEST = (
    "With {allocator}, the largest size at which {job} runs in {capacity} is {size:d}.",
    "Only multiples of {step:d} were tried.",
    "A size must leave the dry run's margin free, here {left_free}.",
)
_LARGER = {
    "not asked": "No larger size was asked for.",
    "live data": "Any larger size has too much live data.",
    "all fail": "Live data fits up to size {bound:d}, but the allocator fails at each larger size.",
    "too close": "Size {close:d} runs in a replay, but is too close to call.",
    "some fail": "Live data fits up to size {bound:d}, but the allocator fails at the larger sizes "
    "that were tried.",
}
_SHOWN_SIZES = 12

_CAVEATS = {
    "survived": ("Earlier failures that the program survived are left out: {survived:,}.",),
    "mismatch": ("The recording did not reproduce ({mismatch}), so these figures are estimates.",),
    "irreproducible": ("These figures are estimates.", "The file lacks {missing}."),
}


def said(table: Sentences, figures: Figures) -> list[str]:
    """The rows of a table whose figure is set."""
    return [say(figures, *sentences) for name, sentences in table.items() if figures.get(name)]


def job(figures: Figures) -> str:
    """A part of a job is not called the job."""
    return "the recorded part" if figures["doubts"] else "the job"


def finding(sentences: tuple[str, ...], figures: Figures) -> tuple[Headline, str]:
    """The first line, and the paragraph after it."""
    doubts = [DOUBTS[name] for name in figures["doubts"] if name not in ("empty", "no history")]
    figures = {**figures, "job": job(figures), "doubt": next(iter(doubts), None)}
    limits = ("The whole job may need more: {doubt}.", _MARGIN, "{assumption}")
    reasons = say(figures, *sentences[1:], *limits)
    return Headline(say(figures, sentences[0])), reasons


def caveats(figures: Figures) -> list[str]:
    return [*figures["remarks"], *said(_CAVEATS, figures)]


def least_capacity(name: str, figures: Figures) -> tuple[Headline, str]:
    return finding(_ON_GPU if figures["safe"] else _CAPACITY[name], figures)


def largest_size(figures: Figures) -> tuple[Headline, str]:
    tried, spans = figures["tried"], figures["failing"]
    which = "smaller sizes" if figures["tried_all"] else f"{tried:,} smaller sizes that were tried"
    words = [str(low) if low == high else f"{low} to {high}" for low, high in spans]
    more = ", and more below those" if len(words) > _SHOWN_SIZES else ""
    smaller = f"Of the {which}, these fail: {', '.join(words[-_SHOWN_SIZES:])}{more}."
    smaller = smaller if spans else f"All the {which} run."
    return finding((*_LARGEST, _LARGER[figures["larger"]], smaller if tried else ""), figures)


def at_size(size: str, result: Figures) -> Headline:
    words = "live data peaks at {peak_requested}, and {policy} reserves {peak_reserved}."
    return Headline(f"At size {size}, {say(result, words)}")
