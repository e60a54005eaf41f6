"""Generated problems, and obviously right answers to them."""

import itertools

import numpy as np

NEEDS_A_GAP = np.array(
    [
        [0, 0, 0, 1, 2, 2, 2, 3, 3, 4, 5],
        [1, 1, 2, 3, 5, 4, 3, 5, 4, 6, 6],
        [1, 1, 4, 2, 1, 1, 2, 3, 1, 2, 4],
    ]
)
"""Lower, upper and size of a problem that no plan fits in its lower bound."""


def scattered(seed, count, longest, largest, steps=None):
    """Lower, upper and size, drawn independently."""
    random = np.random.default_rng(seed)
    lower = random.integers(0, steps or count, count)
    upper = lower + random.integers(1, longest + 1, count)
    return lower, upper, random.integers(1, largest + 1, count)


def tiling(seed, count, side=1024):
    """A square cut into rectangles, pinwheels among them, so that a plan of size `side` exists."""
    random = np.random.default_rng(seed)
    tiles = [(0, side, 0, side)]
    while len(tiles) < count:
        area = np.array([(b - a) * (d - c) * (min(b - a, d - c) > 2) for a, b, c, d in tiles])
        a, b, c, d = tiles.pop(random.choice(len(tiles), p=area / area.sum()))
        x, u = sorted(random.choice(range(a + 1, b), 2, replace=False))
        y, v = sorted(random.choice(range(c + 1, d), 2, replace=False))
        tiles += [
            [(a, x, c, d), (x, b, c, d)],
            [(a, b, c, y), (a, b, y, d)],
            [(a, u, c, y), (u, b, c, v), (x, b, v, d), (a, x, y, d), (x, u, y, v)],
        ][random.integers(3)]
    lower, upper, bottom, top = random.permutation(tiles).T
    return lower, upper, top - bottom


def knotted(seed, count):
    """A small problem in which every step is equally full, which often makes a gap unavoidable."""
    random = np.random.default_rng(seed)
    total, buffers, live = random.integers(5, 10), [], []
    for step in itertools.count():
        while free := total - sum(buffer[2] for buffer in live):
            live.append([step, None, min(free, random.integers(1, total // 2 + 2))])
            buffers.append(live[-1])
        for buffer in live:
            buffer[1] = step + 1
        if len(buffers) >= count:
            return tuple(np.array(buffers).T)
        for _ in range(min(2, len(live) - 1)):
            live.pop(random.integers(len(live)))


def together(lower, upper):
    """For each pair of different buffers, whether they are ever live at once."""
    return (lower[:, None] < upper) & (lower < upper[:, None]) & ~np.eye(len(lower), dtype=bool)


def assert_valid(plan, lower, upper, size, alignment=1):
    tops = plan.offsets + size
    assert not (together(lower, upper) & together(plan.offsets, tops)).any()
    assert (plan.offsets >= 0).all()
    assert not (plan.offsets % alignment).any()
    assert plan.size == tops.max()
    assert plan.lower_bound == max(size[(lower <= t) & (t < upper)].sum() for t in lower)


def first_fit_by_size(lower, upper, size):
    meets, offsets = together(lower, upper), {}
    for buffer in np.argsort(-size, kind="stable"):
        offset = 0
        for other in sorted(offsets, key=offsets.get):
            if meets[buffer, other] and offsets[other] < offset + size[buffer]:
                offset = max(offset, offsets[other] + size[other])
        offsets[buffer] = offset
    return np.array([offsets[buffer] for buffer in range(len(size))])


def fits(lower, upper, size, capacity, alignment=1):
    """Whether any plan fits, by trying every offset for every buffer."""
    buffers = sorted(zip(lower.tolist(), upper.tolist(), size.tolist(), strict=True))
    layouts = {frozenset()}
    for start, end, need in buffers:
        layouts = {frozenset(box for box in layout if box[0] > start) for layout in layouts}
        layouts = {
            layout | {(end, offset, offset + need)}
            for layout in layouts
            for offset in range(0, capacity - need + 1, alignment)
            if all(top <= offset or offset + need <= bottom for _, bottom, top in layout)
        }
    return bool(layouts)
