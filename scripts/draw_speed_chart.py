"""Draws the README's chart from the figures that bench/test_replay.py writes."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = {
    "lm-train": "#a33e12",
    "gpt-varying": "#e07b39",
    "llama-lora": "#f2b880",
    "training": "#1f6fb2",
    "steady": "#5ba3d9",
    "ties": "#a9cfec",
    "crowded": "#8a8f98",
}
"""The real recordings, and then the generated workloads."""
_BAR = 0.125


def main(figures: str, chart: str) -> None:
    rows = [json.loads(line) for line in Path(figures).read_text().splitlines()]
    speed = {(row["policy"], row["workload"]): row["peer"] / row["ours"] for row in rows}
    policies = list(dict.fromkeys(row["policy"] for row in rows))
    if not rows or len(speed) < len(policies) * len(COLOURS):
        print("The chart is left as it is, since this run did not measure all of it.")
        return
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9})
    figure = Figure(figsize=(8.0, 2.6), layout="constrained")
    ax = figure.subplots()
    for column, (workload, colour) in enumerate(COLOURS.items()):
        places = [at + (column - (len(COLOURS) - 1) / 2) * _BAR for at in range(len(policies))]
        heights = [speed[policy, workload] for policy in policies]
        bars = ax.bar(places, heights, 0.9 * _BAR, color=colour, label=workload)
        ax.bar_label(bars, fmt="%.0f", fontsize=8)
    ax.set_xticks(range(len(policies)), policies)
    ax.set_yticks([])
    ax.set_title("Times the speed of the real allocator", loc="left")
    ax.spines[["left", "right", "top"]].set_visible(False)
    figure.legend(ncols=len(COLOURS), frameon=False, loc="outside lower center", columnspacing=1)
    figure.savefig(chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
