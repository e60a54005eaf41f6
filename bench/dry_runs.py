"""Jobs under a dry run and under PyTorch's MemTracker.

As a program, it runs two steps of a 7B Llama under the one named, and prints what that took.
"""

import json
import resource
import sys
import time
from unittest import mock

import torch

import jitalloc as ja


def mem_tracker_peak(job):
    """The peak bytes that MemTracker finds for a job on fake CPU tensors.

    Its tracking of modules is switched off, in its favour: that refuses a second forward pass, is
    slow, and keeps graphs alive.
    """
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker
    from torch.distributed._tools.mod_tracker import ModTracker

    tracker = MemTracker()
    with (
        mock.patch.object(ModTracker, "__enter__"),
        mock.patch.object(ModTracker, "__exit__"),
        mock.patch.object(torch.nn.Module, "to", lambda module, device: module),
        mock.patch.object(torch.nn.init, "trunc_normal_", lambda tensor, **_: tensor),
        FakeTensorMode(),
        tracker,
    ):
        job("cpu")
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def dry_run_peak(job):
    with ja.dry_run() as run:
        job("cuda")
    return ja.simulate(run.trace).peak_requested


def llama(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig()).to(device)
    assert model.num_parameters() == 6_738_415_616
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    tokens = torch.randint(32_000, (1, 2048), device=device)
    for _ in range(2):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    peak = {"dry-run": dry_run_peak, "mem-tracker": mem_tracker_peak}[sys.argv[1]](llama)
    ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"peak": peak, "seconds": time.process_time(), "ram": ram}))
