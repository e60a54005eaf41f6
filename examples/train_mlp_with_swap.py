"""Train a NumPy MLP whose tensors total 2 GiB in 256 MiB of memory, and check the result.

    python examples/train_mlp_with_swap.py [--swap-path FOLDER]

It trains with swap and then without, which needs the full 2 GiB, and compares the weights' bits.
"""

import argparse
import contextlib
import hashlib
import sys
import time

import numpy as np

from jitalloc.pools import Manager
from jitalloc.units import format_size, parse_size

RATE, MOMENTUM = np.float32(1e-4), np.float32(0.9)


class MLP:
    """Residual layers, h <- h + scale * relu(h @ w), trained by SGD with momentum.

    A cycle has one step for each layer going forward, one for the loss, and one for each layer
    going back, which also updates that layer.
    """

    def __init__(self, manager, layers, width, batch):
        self.manager, self.layers, self.width, self.batch = manager, layers, width, batch
        self.scale = np.float32(1 / layers)
        self.writes = {}
        weights, tensors = manager.weight_pool, manager.tensor_pool
        square, rows = (width, width), (batch, width)
        tensors.placeholder("h0", rows)
        tensors.placeholder("target", rows)
        for layer in range(layers):
            forward, back = layer, 2 * layers - layer
            self.add(weights, f"w{layer}", square, writes=[back], reads=[forward])
            self.add(weights, f"velocity{layer}", square, writes=[back])
            self.add(tensors, f"z{layer}", rows, writes=[forward], reads=[back])
            self.add(
                tensors, f"h{layer + 1}", rows, writes=[forward], reads=[forward + 1, back - 1]
            )
            self.add(tensors, f"dh{layer + 1}", rows, writes=[back - 1], reads=[back])
            self.add(tensors, f"dw{layer}", square, writes=[back])

    def add(self, pool, name, shape, writes, reads=()):
        pool.request(name, shape, "float32", [*writes, *reads])
        self.writes[name] = writes  # for the simulation only: the real run sees what changes

    def train(self, iterations):
        """The loss of each iteration."""
        manager, random = self.manager, np.random.default_rng(0)
        for layer in range(self.layers):
            random.random(dtype="float32", out=manager[f"w{layer}"])
            manager[f"w{layer}"] -= 0.5
            manager[f"w{layer}"] *= 4 / self.width**0.5
            manager[f"velocity{layer}"] = 0
        manager.flush()
        self.before = manager.stats
        inputs = random.standard_normal((self.batch, self.width), "float32")
        manager.tensor_pool.fill_placeholder("h0", inputs)
        manager.tensor_pool.fill_placeholder("target", np.tanh(inputs))
        return [self.iterate() for _ in range(iterations)]

    def iterate(self):
        for layer in range(self.layers):
            with self.manager.step(layer, read_only=[f"w{layer}"]) as t:
                np.maximum(t[f"h{layer}"] @ t[f"w{layer}"], 0, out=t[f"z{layer}"])
                t[f"h{layer + 1}"] = t[f"h{layer}"] + self.scale * t[f"z{layer}"]
        with self.manager.step(self.layers) as t:
            t[f"dh{self.layers}"] = t[f"h{self.layers}"] - t["target"]
            loss = float(np.mean(t[f"dh{self.layers}"] ** 2))
        for layer in reversed(range(self.layers)):
            with self.manager.step(2 * self.layers - layer) as t:
                self.backward(t, layer)
        return loss

    def backward(self, t, layer):
        w, velocity, dw = t[f"w{layer}"], t[f"velocity{layer}"], t[f"dw{layer}"]
        dz = t[f"dh{layer + 1}"] * (t[f"z{layer}"] > 0)
        if layer:
            t[f"dh{layer}"] = t[f"dh{layer + 1}"] + self.scale * (dz @ w.T)
        np.matmul(t[f"h{layer}"].T, dz, out=dw)
        velocity *= MOMENTUM
        velocity += dw
        w -= np.multiply(velocity, RATE, out=dw)

    def digest(self):
        digest = hashlib.sha256()
        for name in self.manager.weight_pool:
            digest.update(self.manager[name])
        return digest.hexdigest()


def resident(field):
    """Linux's `VmRSS` (resident bytes now) or `VmHWM` (their peak)."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


def run(options, enable_swap):
    """Train, print what happened, and return the losses and a digest of the weights."""
    start = time.perf_counter()
    with Manager(enable_swap, options.swap_path, memory_budget=options.budget) as manager:
        model = MLP(manager, options.layers, options.width, options.batch)
        manager.allocate()
        losses = model.train(options.iterations)
        print(f"swap {'on' if enable_swap else 'off'}: tensors of {format_size(manager.size)}")
        print(f"  loss {losses[0]:.4f} to {losses[-1]:.4f} in {time.perf_counter() - start:.1f} s")
        if enable_swap:
            read = manager.stats.bytes_read - model.before.bytes_read
            written = manager.stats.bytes_written - model.before.bytes_written
            print(f"  measured:  {format_size(read)} read, {format_size(written)} written")
            cycles, writes = options.iterations, model.writes
            foreseen = manager.simulate(options.budget, cycles=cycles, writes=writes, flushed=True)
            print(f"  simulated: {foreseen}")
        return losses, model.digest()


def warm_up(options):
    """Load the compiled code and BLAS's work space, whose memory is the same for any model."""
    with Manager(True, options.swap_path) as manager:
        model = MLP(manager, layers=2, width=min(options.width, 512), batch=options.batch)
        manager.allocate()
        model.train(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--budget", type=parse_size, default="256MiB")
    parser.add_argument("--swap-path", default="", help="by default the current folder")
    options = parser.parse_args()

    warm_up(options)
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")  # the peak starts again from what is resident now
        baseline = resident("VmRSS")
    with_swap = run(options, enable_swap=True)
    if sys.platform == "linux":
        growth = resident("VmHWM") - baseline
        print(
            f"  peak growth: {format_size(growth)}, {growth / options.budget:.3f} times the budget"
        )
    same = with_swap == run(options, enable_swap=False)
    print(f"bit-identical: {same}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
