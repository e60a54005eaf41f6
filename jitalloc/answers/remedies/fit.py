"""Tries remedies on an unchanged script, and ranks those with which it fits."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jitalloc.answers.facts import Remedies, Remedy, plain
from jitalloc.answers.remedies.searches import Planner
from jitalloc.answers.remedies.trials import Arguments, ScriptTrial, ScriptTrials
from jitalloc.answers.wording import remedies as wording
from jitalloc.recording.dry.remedies.edits import Edit, batch_of, gpus_of
from jitalloc.support.arguments import listed, whole_number
from jitalloc.support.cards import card_of, card_to_imitate, parse_capacity
from jitalloc.support.progress import progress
from jitalloc.support.text import Answer, Section
from jitalloc.support.threads import cores
from jitalloc.units import Size


@dataclass(frozen=True, repr=False)
class Fitting(Remedies, Answer):
    """Whether a script fits as it is, and the `remedies` that were tried, the best first."""

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def sections(self) -> list[Section]:
        return wording.sections(self)


def fit(
    script: str | os.PathLike[str],
    capacity: Size,
    arguments: Iterable[object] = (),
    *,
    gpus: int | None = None,
    card: str | None = None,
    workers: int | None = None,
) -> Fitting:
    """Find the changes with which a PyTorch script fits, each by a dry run in a forked process.

    `arguments` go to the script. One in braces, such as `"{16}"`, is its batch; so is the value of
    an option such as `--batch-size`. `gpus` is for a torchrun script, and `card` defaults to the
    one that `capacity` names. It takes about twenty dry runs, `workers` at a time, and imports
    the script's libraries into this process. Raises as a dry run does if the script cannot start.
    """
    available, named = parse_capacity(capacity), card_of(capacity)
    imitated = card_to_imitate(card, capacity)
    workers = cores() if workers is None else whole_number(workers, "workers", 1, 256)
    given = Arguments(listed(arguments))
    options = {"workspace": None, "card": imitated.name, "gpus": gpus}
    with progress("dry runs", None) as advance:
        trials = ScriptTrials(os.fspath(script), given, capacity, options, workers, advance)
        baseline, origin = trials.baseline, trials.trace.origin
        planner, tried = Planner(baseline, trials.survey, available), []
        if not baseline.fits and not origin.doubt:
            settings = origin.recording.settings if origin.recording else {}
            planner.plan(given, settings, imitated.has_bfloat16)
        if not origin.doubt and (planner.doses or planner.others or gpus):
            trials.preload()
            tried = _search(trials, planner, gpus)
    rows = [_row(trial, baseline, given.batch) for trial in tried if trial.edits]
    return Fitting(
        fits=baseline.fits,
        need=baseline.need,
        margin=baseline.margin,
        available=available,
        card=named.name if named else "",
        doubt=origin.doubt,
        model=trials.survey.model_class,
        has_batch=given.batch is not None,
        dry_runs=len(trials),
        remedies=tuple(sorted(dict.fromkeys(rows), key=_cost)),
        notes=tuple(origin.notes),
    )


def _search(trials: ScriptTrials, planner: Planner, gpus: int | None) -> list[ScriptTrial]:
    """Each remedy alone; and if none that keeps the results is enough, several together."""
    searches = [planner.mildest(doses) for doses in (*planner.doses, *planner.others)]
    tried = trials.finish(searches + ([planner.fewest_gpus(gpus)] if gpus else []))
    keeping, changing = tried[: len(planner.doses)], tried[len(planner.doses) : len(searches)]
    if trials.baseline.fits or any(trial.fits for trial in keeping):
        return tried
    helpful = [edit for trial in keeping if _helps(trial, trials.baseline) for edit in trial.edits]
    if len(helpful) > 1:
        tried += trials.finish([planner.together(helpful)])
    if any(trial.fits for trial in tried):
        return tried
    strongest: dict[str, Edit] = {}  # of the dtypes, and of the optimizers
    for trial in sorted(changing, key=lambda trial: trial.live):
        if _helps(trial, trials.baseline) and trial.edits[0].place != "command":
            strongest.setdefault(trial.edits[0].place, trial.edits[0])
    if strongest and len(helpful) + len(strongest) > 1:
        tried += trials.finish([planner.together([*helpful, *strongest.values()])])
    return tried


def _helps(trial: ScriptTrial, baseline: ScriptTrial) -> bool:
    """Whether it changes the trace. It may gain nothing alone, and still help with others."""
    return not trial.problem and (trial.events != baseline.events or trial.need != baseline.need)


def _row(trial: ScriptTrial, baseline: ScriptTrial, batch: int | None) -> Remedy:
    edits: Sequence[Edit] = trial.edits
    smaller = batch_of(edits)
    flops = trial.flops * (batch / smaller if batch and smaller else 1)
    return Remedy(
        name=" + ".join(edit.name for edit in edits),
        fits=trial.fits,
        need=None if trial.problem else trial.need,
        extra_arithmetic=max(flops / baseline.flops - 1, 0) if baseline.flops else 0.0,
        changes_results=any(edit.changes_results for edit in edits),
        gpus=gpus_of(edits),
        lines=tuple((edit.place, edit.lines) for edit in edits),
        problem=trial.problem,
    )


def _cost(row: Remedy) -> tuple[Any, ...]:
    if not row.fits:
        return True, bool(row.problem), row.need or 0
    cost = row.changes_results, row.gpus is not None, round(row.extra_arithmetic, 2), len(row.lines)
    return False, *cost
