"""The first line of an explanation, its reasons and its advice."""

import shlex

from jitalloc.answers.facts import LEAK, LIVE_DATA, OUTSIDE, SETTING, UNKNOWN_CAUSE, Facts
from jitalloc.answers.wording.findings import FINDINGS
from jitalloc.answers.wording.notes import DOUBTS, ENDS_AT_FAILURE
from jitalloc.answers.wording.templates import say
from jitalloc.traces.stacks import blame
from jitalloc.units import format_size

WIDTH = 80
"""A first line leaves out its last figures rather than grow longer than this."""
_MUCH = 0.4
"""A first line names a part of the peak of live data that is at least this share of it."""
_MOSTLY = 0.9
"""A smaller batch cannot help if the model and its optimizer are this share of that peak."""
_TRY_TUNE = "Try: jitalloc tune, which looks for a setting with which it fits."

_CATEGORIES = {
    "parameter": ("parameters", "quantisation", "sharding", "a smaller dtype"),
    "gradient": ("gradients", "sharding", "freezing", "an optimizer step inside backward"),
    "optimizer": ("optimizer state", "8-bit", "sharding", "offloading"),
    "activation": ("activations", "a smaller batch", "checkpointing", "mixed precision"),
    "temporary": ("temporaries", "a smaller batch", "smaller chunks of work", "fusion"),
    "kv_cache": ("KV cache", "a smaller batch", "a shorter context", "a quantised cache"),
    "communication": ("communication buffers", "smaller FSDP units", "gradient_as_bucket_view"),
}
"""Each category's noun, and then what usually shrinks it."""
_CLOSE = {
    "too close": "too close to call. Needs {need}.",
    "workspace": "too close to call. Needs {need}.",
    "margin": "it needs {need}, give or take {margin}.",
    "compiled": "it needs {need} uncompiled.",
}
"""The end of the first line, for each `Fit.closeness`."""
_VARIES = (
    "A replay runs in {least}, but some fail in more: the driver's addresses and the exact size "
    "decide."
)
_REMEDIES = {
    "freezing": ("freezing layers", ""),
    "8-bit": ("an 8-bit or factored optimizer", ""),
    "fusion": ("fused kernels", ""),
    "sharding": ("sharding", "sharding over more GPUs"),
    "checkpointing": ("checkpointing", "shorter inputs"),
    "mixed precision": ("mixed precision if the job runs in fp32", ""),
    "quantisation": ("quantisation", "fewer bits"),
}
"""What to suggest to a job that does not show the technique, and to one that does."""
_MOMENTS = {
    "failure": ("When {request} failed, at event {event:d}", "when {request} failed"),
    "peak": ("At the peak of memory held, event {event:d}", "at its peak"),
    "live peak": ("At the peak of live data, event {event:d}", "at the live peak"),
    "most live": ("At the peak of live data, event {event:d}", "at its peak"),
    "start": ("When the recording began", "at the start"),
    "end": ("At the end, event {event:d}", "at the end"),
    "final state": ("In the final state", "at the end"),
    "event": ("After event {event:d}", "after event {event:d}"),
}
"""Each moment as a heading, and within a sentence."""


def when(facts: Facts) -> str:
    """The moment that is explained, as a heading."""
    state = facts.state
    if state.failed and "no history" in facts.fit.doubts:
        return say(state._asdict(), "When {request} failed")
    return say(state._asdict(), _MOMENTS[state.when][0]) or "Before any event"


def headline(facts: Facts) -> str:
    """One line that answers the question."""
    verdict, fit, state = facts.judgement, facts.fit, facts.state
    figures = {
        **verdict.figures,
        **fit._asdict(),
        "why": say(verdict.figures, FINDINGS[verdict.finding].brief),
        "doubt": fit.doubts and DOUBTS[fit.doubts[0]],
        "when": say(state._asdict(), _MOMENTS[state.when][1]),
        "held": facts.malloc.held if facts.malloc else state.reserved,
        "live": (facts.malloc or state).parts["live"],
        "mostly": _mostly(facts),
        "runs_out": _runs_out(facts),
        "more": (fit.need or 0) - (fit.available or 0),
        "missing": _nouns(facts.contents.not_reached[:1]),
    }
    lines = [line for template in _headlines(facts) if (line := say(figures, template))]
    return next((line for line in lines if len(line) <= WIDTH), lines[-1])


def _headlines(facts: Facts) -> list[str]:
    """The templates that suit, best first. The last one never lacks a figure."""
    cause, fit, state = facts.judgement.cause, facts.fit, facts.state
    is_unasked = state.when in ("peak", "most live", "start")
    if fit.is_close and (state.failed or (cause != LEAK and is_unasked)):
        lead = "Cannot show that it fits in {available}: "
        return [lead + _CLOSE[fit.closeness], lead + "{doubt}."]
    if state.failed:
        return _of_failure(facts)
    if fit.fits is False or (state.when in ("event", "live peak") and state.event is not None):
        return [f"{when(facts)}: {{live}} is live{end}" for end in (", in {held}.", ".")]
    if cause == LEAK:
        if fit.doubts == ("leak",):
            return ["Runs out of {available} at {runs_out}: {why}.", "Has {why}."]
        return ["Cannot show that it fits in {available}: {why}.", "Has {why}."]
    if fit.fits is None:
        question = "what the job needs" if fit.available is None else "that it fits in {available}"
        return [f"Cannot show {question}: {{doubt}}."]
    if facts.malloc:
        held = "malloc holds {held} {when}"
        held = held if fit.available is None else f"Fits in {{available}}: {held}"
        if cause == LIVE_DATA:
            return [f"{held}, for {{live}} of live data.", f"{held}."]
        return [f"{held}, {{share:.0%}} of it free{end}" for end in (": {why}.", ".")]
    amount = "reserves {peak_reserved}" if fit.need is None else "needs {need}"
    amount += ", give or take {margin}" if fit.margin else ""
    lead = amount.capitalize() if fit.available is None else f"Fits in {{available}}: it {amount}"
    return [f"{lead}; {{mostly}}.", f"{lead} for {{peak_live}} of live data.", f"{lead}."]


def _of_failure(facts: Facts) -> list[str]:
    cause, fit = facts.judgement.cause, facts.fit
    if fit.closeness:
        return ["Cannot show that it fits in {available}: {doubt}."]
    if fit.available is None:
        return ["Ran out of memory: {why}."]
    if facts.judgement.finding == "unstated fraction":
        return ["Ran out of memory with {device_free} free: {why}."]
    verb = "Ran out of memory" if fit.ran_out else "Does not fit"
    lead = verb + " in {available}: {why}"
    if facts.contents.not_reached and cause == LIVE_DATA:
        return [lead + ", before it had {missing}.", verb + ", even before it had {missing}."]
    if fit.ran_out:
        return [lead + ", by at least {short}.", lead + "."]
    lead += "."
    if cause in (LEAK, OUTSIDE) or fit.need is None or fit.need <= fit.available:
        return [f"{lead} At least {{short}} short.", lead]
    if fit.doubts:
        return [f"{lead} Needs at least {{need}}.", lead]
    return [f"{lead} Needs {{need}}, {{more}} more.", f"{lead} Needs {{need}}.", lead]


def _nouns(categories: tuple[str, ...]) -> str:
    return " or ".join(_CATEGORIES[name][0] for name in categories)


def _lasting(facts: Facts) -> tuple[int, int]:
    """The bytes of the model and its optimizer at the peak of live data, and that peak."""
    sizes = facts.contents.largest.at_peak if facts.contents.largest else {}
    lasting = (sizes.get(name, 0) for name in ("parameter", "gradient", "optimizer"))
    return sum(lasting), sum(sizes.values())


def _mostly(facts: Facts) -> str:
    """What most of the peak of live data is."""
    largest, (lasting, peak) = facts.contents.largest, _lasting(facts)
    if largest is None:
        return ""
    size, noun = largest.at_peak[largest.category], _CATEGORIES[largest.category][0]
    if lasting >= max(size, peak / 2):
        size = lasting
        noun = "the model and its optimizer" if largest.at_peak["optimizer"] else "the model"
    elif largest.category == "temporary" and not largest.at_peak["activation"]:
        return ""  # with no backward pass, whatever is freed counts as a temporary
    return f"{size / peak:.0%} is {noun}" if size >= _MUCH * peak else ""


def _runs_out(facts: Facts) -> str:
    if facts.contents.runs_out_between is None:
        return ""
    first, last = facts.contents.runs_out_between
    return f"about step {first:,}" if first == last else f"step {first:,} to {last:,}"


def about_growth(facts: Facts) -> str:
    """How fast live data grows, and when that fills the memory; empty if it does not grow."""
    contents = facts.contents
    if not contents.growth:
        return ""
    figures = {"line": contents.leaks[0][0], "runs_out": _runs_out(facts)} | contents._asdict()
    return say(
        figures,
        "Live data grows by {growth} a step over the {steps:,} recorded steps.",
        "The most is from {line:place}.",
        "At that rate memory runs out at {runs_out}, counting from 0.",
    )


def reasons(facts: Facts) -> str:
    """The figures behind the first line, and what the input cannot show."""
    verdict, fit, subject, state = facts.judgement, facts.fit, facts.subject, facts.state
    coverage, is_leak = subject.coverage, verdict.cause == LEAK
    figures = fit._asdict() | {
        "assumption": subject.assumption if subject.is_foreign else "",
        "doubt": coverage and coverage.doubt(),
        "so_far": fit.need if fit.fits is None and fit.doubts[0] not in (*_CLOSE, "leak") else None,
        "uncertain": subject.uncertain,
        "why": about_growth(facts)
        if is_leak
        else say(verdict.figures, *FINDINGS[verdict.finding].reasons),
        "line": blame(state.stack),
        "missing": _nouns(facts.contents.not_reached),
        "nccl": facts.subject.nccl,
    }
    rest = ENDS_AT_FAILURE
    if figures["missing"]:
        rest = (
            "The job failed before it had {missing}. If it trains, the rest of the step comes on "
            "top, so it may need far more."
        )
    return say(
        figures,
        "{assumption}",
        _VARIES * (fit.closeness == "too close"),
        "{doubt}" * (not state.failed),
        "The part that ran needs {so_far}.",
        "A setting lets the allocator use only {usable} of the {need}.",
        _about_margin(facts),
        "{why}",
        "The request came from {line:place}." * (verdict.finding != "later peak" and not is_leak),
        "{doubt}" * state.failed,
        rest * ("ends at failure" in fit.doubts and not is_leak),
    )


def _about_margin(facts: Facts) -> str:
    """The template for what the first line does not say of a dry run's margin."""
    fit, uncertain = facts.fit, facts.subject.uncertain
    if "compiled" in fit.doubts:
        return "Compiled, it may need less by enough to fit. Uncompiled, it fails:"
    if facts.subject.nccl:
        return "The margin of {margin} allows {nccl} for NCCL's own memory."
    if uncertain:
        return "The margin of {margin} allows for cuDNN's workspaces for {uncertain}."
    if "margin" in fit.doubts:
        return "A GPU's kernels can move the need by the margin of {margin}, either way."
    return "The dry run's margin is {margin}." if fit.fits is False else ""


def remedy(facts: Facts) -> str:
    """What usually shrinks the peak's largest category, and the most that this could gain."""
    largest, available = facts.contents.largest, facts.fit.available
    if largest is None or facts.judgement.cause == LEAK:
        return ""
    (noun, *ways), (lasting, peak) = _CATEGORIES[largest.category], _lasting(facts)
    if largest.category == "temporary" and largest.from_update:
        ways = ["foreach=False in the optimizer, whose step makes them,", "a fused optimizer"]
    *others, last = filter(None, (_REMEDIES.get(w, (w,))[w in largest.in_use] for w in ways))
    usual = f"{', '.join(others)} or {last}"
    gain = "With no {noun} at all, it would need about {need_without}."
    if largest.need_without is None:
        gain = "With no {noun} at all, live data would peak at {peak_without}."
    is_fixed = lasting >= _MOSTLY * peak or (available is not None and lasting > available)
    return say(
        largest._asdict() | {"noun": noun, "usual": usual, "lasting": lasting},
        "To shrink the {noun}, try {usual}.",
        gain * ("ends at failure" not in facts.fit.doubts),
        "A smaller batch cannot help: the model and its optimizer take {lasting}." * is_fixed,
    )


def _fit_command(facts: Facts) -> str:
    """For a dry run, the command that tries remedies on its script."""
    coverage, available = facts.subject.coverage, facts.fit.available
    if coverage is None or available is None:
        return ""
    script, *arguments = coverage.command or ("SCRIPT",)
    capacity = facts.subject.asked_card or format_size(available).replace(" ", "")
    options = ["--capacity", capacity, *(["--gpus", str(coverage.gpus)] if coverage.gpus else [])]
    return shlex.join(
        ["jitalloc", "fit", script, *options, *(["--", *arguments] if arguments else [])]
    )


def advice(facts: Facts) -> str:
    """The next thing to try; empty if the job fits, or nothing is known to help."""
    verdict, malloc = facts.judgement, facts.malloc
    if verdict.cause == LEAK:
        return "Free what each step leaves behind. More memory or a setting only delays a failure."
    if malloc and verdict.cause != LIVE_DATA:
        return say(
            vars(malloc),
            "{trim_call} here would give back {trim_returns}"
            + ", and drop {trim_drops} of free pages from resident memory" * bool(malloc.trim_drops)
            + ".",
            "Try: jitalloc tune, which looks for a setting that holds less.",
        )
    if (command := _fit_command(facts)) and (facts.state.failed or facts.fit.is_close):
        return f"Try: {command}"
    if facts.fit.is_close and not facts.fit.margin:
        return _TRY_TUNE
    if not facts.state.failed:
        is_asked = facts.fit.fits and facts.fit.available is None
        return remedy(facts) if is_asked else ""
    if verdict.cause == LIVE_DATA:
        return remedy(facts)
    is_limit = verdict.cause == SETTING and verdict.finding != "segment size"
    if is_limit or verdict.cause in (OUTSIDE, UNKNOWN_CAUSE) or verdict.finding == "delayed peak":
        return ""
    return _TRY_TUNE
