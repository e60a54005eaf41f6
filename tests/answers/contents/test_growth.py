import random
from collections import deque

import numpy as np
import pytest

import jitalloc as ja
from jitalloc.answers.contents import forecast
from jitalloc.answers.contents.blocks import Blocks
from jitalloc.answers.contents.growth import find_growth
from tests.conftest import ROOT
from tests.events import MiB
from tests.traces.pytorch import import_torch
from tests.traces.training import Job, loss_of, small_model


def growth_of(trace):
    return find_growth(Blocks(trace))


def line(number):
    return [("train.py", number, "run")]


def loop(steps, extra=lambda job, step: None, lengths=lambda step: 100, stacks=False):
    """Each step replaces its output, and does something `extra`."""
    job, output = Job(), []
    job.alloc(500 * MiB)
    for step in range(steps):
        size = lengths(step) * MiB
        held = [job.alloc(size, line(at) if stacks else "none") for at in (1, 2, 3)]
        extra(job, step)
        job.free(*held[:2], *output)
        output = held[2:]
    return job.trace()


def leak(job, step):
    job.alloc(5 * MiB)


def varying(step):
    return random.Random(step).randint(20, 200)


def first_failing_step(trace, starts, capacity):
    return (
        np.searchsorted(starts, ja.simulate(trace, "torch-caching", capacity).failures[0], "right")
        - 1
    )


def test_the_known_leak_and_the_step_at_which_it_fails():
    growth = growth_of(ja.read_trace(ROOT / "tests/data/cases/answers/leak-per-step.csv"))
    assert (growth.per_step, len(growth.steps)) == (300 * MiB, 40)
    # Step s holds 3 GiB and s + 1 blocks of 300 MiB.
    assert growth.runs_out_at("12GiB", "torch-caching") == 9 * 1024 // 300
    assert growth.runs_out_at("80GiB", "torch-caching") == 77 * 1024 // 300
    assert growth.runs_out_at("1GiB", "torch-caching") == 0


@pytest.mark.parametrize("stacks", [True, False])
@pytest.mark.parametrize("lengths", [lambda step: 100, varying, lambda step: 20 + 5 * step])
def test_only_the_loop_that_leaks_grows_whatever_its_batches(lengths, stacks):
    healthy = growth_of(loop(20, lengths=lengths, stacks=stacks))
    assert (healthy.per_step, healthy.lines, healthy.runs_out_at("1GiB")) == (0, [], None)
    assert growth_of(loop(20, leak, lengths, stacks)).per_step == 5 * MiB


def test_lines_come_largest_first_without_what_is_made_once():
    def extra(job, step):
        job.alloc(MiB, line(7)), job.alloc(3 * MiB, line(8))
        if step in (0, 12):
            job.alloc(900 * MiB, line(9))

    growth = growth_of(loop(20, extra, stacks=True))
    assert growth.lines == [("train.py:8 in run", 3 * MiB), ("train.py:7 in run", MiB)]
    assert growth.per_step == 4 * MiB


def test_a_leak_on_every_fourth_step_is_averaged():
    trace = loop(65, lambda job, step: step % 4 or job.alloc(8 * MiB, line(7)), stacks=True)
    growth = growth_of(trace)
    assert growth.per_step * len(growth.steps) == pytest.approx(65 * 2 * MiB, rel=0.05)


@pytest.mark.parametrize("length", [2, 8, 15])
def test_a_queue_that_fills_up_is_warm_up(length):
    queue = deque()

    def extra(job, step):
        queue.append(job.alloc(varying(step), line(7)))
        if len(queue) > length:
            job.free(queue.popleft())

    assert growth_of(loop(20, extra, stacks=True)).per_step == 0


def test_a_block_that_is_replaced_by_a_longer_one_is_a_leak():
    history = []

    def extra(job, step):
        history.append(job.alloc((step + 1) * MiB, line(7)))
        job.free(*history[-2:-1])

    growth = growth_of(loop(20, extra, stacks=True))
    assert growth.lines == [("train.py:7 in run", MiB)]
    longer = loop(400, lambda job, step: (step or history.clear(), extra(job, step)), stacks=True)
    real = first_failing_step(longer, growth_of(longer).steps, "1500MiB")
    assert abs(growth.runs_out_at("1500MiB", "torch-caching") - real) <= 2


def test_the_forecast_allows_for_the_allocators_overhead():
    def extra(job, step):
        job.alloc(7 * MiB)  # two fit in a segment of 20 MiB

    longer = loop(200, extra)
    real = first_failing_step(longer, growth_of(longer).steps, "2GiB")
    assert real < (2048 - 900) / 7 - 20
    assert growth_of(loop(10, extra)).runs_out_at("2GiB", "torch-caching") == real


def test_a_distant_failure_is_found_from_the_trend(monkeypatch):
    growth = growth_of(loop(10, lambda job, step: job.alloc(7 * MiB)))
    replayed = growth.runs_out_at("80GiB", "torch-caching")
    monkeypatch.setattr(forecast, "MOST_EVENTS", 4000)
    assert growth.runs_out_at("80GiB", "torch-caching") == pytest.approx(replayed, rel=0.01)


def record_training(steps, keeps_graphs, lengths=lambda step: 4000, stacks=False):
    torch = import_torch()
    with ja.record_torch("cpu", stacks=stacks) as recorder:
        model, losses = small_model(), []
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(steps):
            loss = loss_of(model, lengths(step))
            loss.backward(retain_graph=keeps_graphs)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss if keeps_graphs else loss.item())
        del losses
    return recorder.trace


def test_a_real_loop_that_keeps_its_graphs_is_found_with_its_line_and_its_last_step():
    growth, longer = growth_of(record_training(6, True, stacks=True)), record_training(40, True)
    # The graph holds the tokens and targets, the embedding, four layers' outputs and the softmax.
    assert growth.per_step == pytest.approx(4000 * (2 * 8 + 4 * (24 + 4 * 40 + 7)), rel=0.01)
    assert any("training.py" in source for source, _ in growth.lines)
    for capacity in ("80MiB", "120MiB"):
        real = first_failing_step(longer, growth_of(longer).steps, capacity)
        assert abs(growth.runs_out_at(capacity, "torch-caching") - real) <= 2


def test_a_real_loop_with_ever_longer_batches_does_not_leak():
    assert growth_of(record_training(8, False, lambda step: 50 + 30 * step)).per_step == 0


def test_a_real_evaluation_that_adds_up_its_losses_leaks():
    model, total = small_model(), 0
    with ja.record_torch("cpu") as recorder:
        for _ in range(6):
            total = total + loss_of(model, 4000)
    growth = growth_of(recorder.trace)
    assert len(growth.steps) == 6
    assert growth.per_step == pytest.approx(4000 * (2 * 8 + 4 * (24 + 4 * 40 + 7)), rel=0.01)


def test_no_real_recording_leaks(shared):
    patterns = ("recordings/*", "traces/torch-*/*", "traces/malloc/*", "traces/tensorflow-bfc/*")
    files = [file for each in patterns for file in shared.glob(each) if file.suffix != ".md"]
    found = {file.name: growth_of(ja.read_trace(file)) for file in files}
    assert {name for name, growth in found.items() if growth and growth.per_step} == set()
    assert len(found["lm-small-midrun.pickle.gz"].steps) == 5
    assert len(found["cuda-resnet50-2021-no-addr.json.gz"].steps) == 6
    assert found["xl-two-forwards-ctx128-fp32.pickle.gz"] is None


def test_no_part_of_one_real_step_leaks(shared):
    trace = ja.read_trace(shared / "traces/torch-snapshot/lm-train-midrun.pickle.gz")
    cuts = range(0, len(trace), 2000)
    parts = [*(trace[:cut] for cut in cuts), *(trace[cut : cut + 2000] for cut in cuts)]
    assert [growth_of(part) for part in parts] == [None] * len(parts)
