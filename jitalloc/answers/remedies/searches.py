"""Which edits to try for a job, and in what order."""

import importlib.util
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from jitalloc.answers.remedies.trials import Arguments, Edits, ScriptTrial, Search
from jitalloc.recording.dry.remedies import edits
from jitalloc.recording.dry.remedies.edits import Edit, ScriptSurvey
from jitalloc.recording.dry.settings import conf_variable

_GPUS = (1, 2, 4, *range(8, 65, 8), 96, 128, 192, 256, 512, 1024)
_LEAST_GAIN = 0.02
"""More GPUs are no remedy once twice as many save less than this share of the live data."""
_NEAR_THE_END = 3
"""Fitting is not monotonic, so this many of the strongest doses are tried before giving up."""


class Planner:
    """A *dose* is an edit with a number, such as how many blocks to checkpoint."""

    def __init__(self, baseline: ScriptTrial, survey: ScriptSurvey, available: int) -> None:
        self._baseline, self._survey, self._available = baseline, survey, available
        self.doses: list[list[Edit]] = []
        """For each remedy that keeps the results, its edits from the mildest to the strongest."""
        self.others: list[list[Edit]] = []
        """The same for those that change the results."""

    def plan(self, arguments: Arguments, settings: Mapping[str, Any], has_bfloat16: bool) -> None:
        """`settings` are those that the script gives the allocator."""
        survey, batch = self._survey, arguments.batch or 1
        trains, has_model = survey.flops > 0 or bool(survey.optimizer), survey.model is not None
        smaller = {n: shlex.join(arguments.with_batch(n)) for n in range(batch - 1, 0, -1)}
        if not settings.get("expandable_segments"):
            self.doses.append([edits.expandable_segments(os.environ.get(conf_variable(), ""))])
        if smaller:
            self.others.append([edits.smaller_batch(*each) for each in smaller.items()])
        if smaller and trains:
            parts = [n for n in smaller if batch % n == 0]
            self.doses.append(
                [edits.accumulation(survey, n, batch // n, smaller[n]) for n in parts]
            )
        if (
            trains
            and has_model
            and survey.takes_labels
            and survey.model_type in edits.CHUNKED_MODELS
        ):
            self.doses.append([edits.chunked_loss()])
        if trains and has_model and survey.blocks:
            counts = range(1, len(survey.blocks) + 1)
            self.doses.append([edits.checkpointing(survey, count) for count in counts])
        if has_model and survey.is_float32 and has_bfloat16:
            self.others += [[edits.autocast()]] * (not survey.has_autocast)
            self.others.append([edits.bfloat16(survey)])
        if survey.optimizer in ("Adam", "AdamW"):
            if importlib.util.find_spec("bitsandbytes"):
                self.others.append([edits.optimizer_in_8_bits(survey.optimizer)])
            self.others.append([edits.factored_optimizer(survey.optimizer)])

    def mildest(self, doses: Sequence[Edit]) -> Search[ScriptTrial]:
        """The trial of the mildest dose that fits, or else of the strongest."""
        with_dose = partial(_with_dose, (), doses)
        strongest = trial = yield with_dose(high := len(doses) - 1)
        while (
            not trial.fits
            and self._is_near(strongest)
            and high > max(len(doses) - _NEAR_THE_END, 0)
        ):
            trial = yield with_dose(high := high - 1)
        if not trial.fits:
            return strongest
        return (yield from self._narrow(with_dose, -1, self._baseline, high, trial))

    def _is_near(self, trial: ScriptTrial) -> bool:
        return not trial.problem and trial.live + trial.margin < self._available

    def _narrow(
        self,
        edits_at: Callable[[int], Edits],
        low: int,
        failed: ScriptTrial,
        high: int,
        fitted: ScriptTrial,
    ) -> Search[ScriptTrial]:
        """Guesses by a straight line between the needs, and halves the range every third time."""
        turn = 0
        while high - low > 1:
            turn += 1
            over, span = failed.need + failed.margin - self._available, failed.need - fitted.need
            share = over / span if span > 0 and turn % 3 else 0.5
            at = min(max(low + round(share * (high - low)), low + 1), high - 1)
            trial = yield edits_at(at)
            if trial.fits:
                high, fitted = at, trial
            else:
                low, failed = at, failed if trial.problem else trial
        return fitted

    def fewest_gpus(self, gpus: int) -> Search[ScriptTrial]:
        """The trial on the fewest GPUs that fit, or else on the most that were worth trying."""
        counts = sorted({*_GPUS, gpus})

        def on(at: int) -> Edits:
            return () if counts[at] == gpus else (edits.more_gpus(counts[at]),)

        low, failed, high, trial = -1, self._baseline, counts.index(gpus), self._baseline
        while not trial.fits:
            low, failed = high, trial
            if not (more := [count for count in counts if count >= 2 * counts[low]]):
                return trial
            trial = yield on(high := counts.index(more[0]))
            if not trial.fits and (trial.problem or trial.live > (1 - _LEAST_GAIN) * failed.live):
                return trial
        return (yield from self._narrow(on, low, failed, high, trial))

    def together(self, helpful: Sequence[Edit]) -> Search[ScriptTrial]:
        """These edits at once, less each that is not needed. The costliest, the last, go first."""
        trial = yield tuple(helpful)
        for edit in reversed(helpful) if trial.fits else ():
            if len(trial.edits) > 1:
                fewer = yield tuple(each for each in trial.edits if each != edit)
                trial = fewer if fewer.fits else trial
        for doses in self.doses if trial.fits else ():
            if len(doses) > 1 and doses[-1] in trial.edits:
                rest = tuple(each for each in trial.edits if each != doses[-1])
                without = yield rest
                dosed = partial(_with_dose, rest, doses)
                trial = yield from self._narrow(dosed, -1, without, len(doses) - 1, trial)
        return trial


def _with_dose(others: Edits, doses: Sequence[Edit], at: int) -> Edits:
    return (*others, doses[at])
