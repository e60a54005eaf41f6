"""Compares the classic policies over 30 seeds. Run it as: python compare_fits.py CHART.svg"""

import sys

import numpy as np
from matplotlib.figure import Figure

import jitalloc as ja

SEEDS, T_95 = 30, 2.045  # Student's t for a 95% interval from 30 samples
POLICIES = {
    f"{fit} fit": ja.policy("sequential-fit", fit=fit, alignment=16)
    for fit in ("first", "next", "best", "worst")
} | {
    "slab": ja.policy("slab"),
    "binary buddy": ja.policy("binary-buddy", min_block_size=16, segment_size="256KiB"),
    "Paddle's buddy": ja.policy("paddle-buddy", min_chunk_size=16, max_chunk_size="256KiB"),
}

workload = ja.workloads.steady(100_000, live=2000, sizes=(16, "32KiB"))
means, margins = [], []
for name, policy in POLICIES.items():
    runs = ja.sweep(workload, policy, seeds=SEEDS, measure="means")
    waste = 100 * (1 - runs["mean_requested"].to_numpy() / runs["mean_reserved"].to_numpy())
    means.append(waste.mean())
    margins.append(T_95 * waste.std(ddof=1) / np.sqrt(SEEDS))
    print(f"{name:15} {means[-1]:4.1f}% ± {margins[-1]:.1f}")

figure = Figure(figsize=(6.4, 2.6), layout="constrained")
ax = figure.subplots()
bars = ax.barh(list(POLICIES), means, xerr=margins, capsize=3, color="#5ba3d9")
ax.bar_label(bars, fmt="%.1f", padding=4)
ax.invert_yaxis()
ax.set_xlabel("Reserved bytes that hold no data (%), with 95% confidence intervals")
ax.spines[["right", "top"]].set_visible(False)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "fits.svg")
