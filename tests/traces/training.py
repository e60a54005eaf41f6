"""Real PyTorch training on the CPU, and jobs written block by block."""

import jitalloc as ja
from tests.traces.pytorch import import_torch

STACKS = {
    "none": [],
    "main": [("train.py", 3, "<module>")],
    "forward": [("model.py", 20, "forward"), ("train.py", 5, "<module>")],
    "backward": [("??", 0, "torch::autograd::Engine::thread_main")],
    "seed": [("torch/autograd/__init__.py", 9, "_make_grads"), ("_tensor.py", 6, "backward")],
    "update": [("torch/optim/adam.py", 70, "step"), ("train.py", 8, "<module>")],
}


class Job:
    """Writes a trace. A stack is a key of `STACKS` or a list of frames."""

    def __init__(self):
        self.rows, self.stacks = [], [[]]

    def alloc(self, size, stack="none"):
        frames = STACKS[stack] if isinstance(stack, str) else stack
        if frames not in self.stacks:
            self.stacks.append(frames)
        self.rows.append(("alloc", len(self.rows), size, self.stacks.index(frames)))
        return len(self.rows) - 1

    def free(self, *blocks):
        self.rows += [("free", block, 0, 0) for block in blocks]

    def trace(self):
        op, ids, size, stack = zip(*self.rows, strict=True)
        return ja.Trace(op, ids, size, stack=stack, stacks=self.stacks)


def small_model():
    nn = import_torch().nn
    layers = nn.Embedding(50, 24), nn.Linear(24, 40), nn.BatchNorm1d(40), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(40, 40), nn.GELU(), nn.Linear(40, 7))


def loss_of(model, batch=40):
    torch = import_torch()
    tokens, targets = torch.randint(50, (batch,)), torch.randint(7, (batch,))
    return torch.nn.functional.cross_entropy(model(tokens), targets)
