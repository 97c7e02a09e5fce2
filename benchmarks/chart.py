"""The README's chart."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .harness import figure


def draw(path: str, results: dict[str, dict[str, Any]], panels: dict[str, tuple[str, float]]) -> None:
    """A panel for each row of the results, with the name and value of its physical limit."""
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwell", "font.size": 9})
    chart, places = Figure((10, 2.9), layout="constrained"), np.arange(len(results))
    colours = ["#2563eb" if name.startswith("Shardwell") else "#6b7280" for name in results]
    for axes, (row, (what, limit)) in zip(chart.subplots(1, 3, sharey=True), panels.items(), strict=True):
        for call, (label, opacity) in enumerate([("put", 0.55), ("get", 1)]):
            rates = [rows[row][call] for rows in results.values()]
            bars = axes.barh(places + 0.4 * call, rates, 0.38, color=colours, alpha=opacity)
            axes.bar_label(bars, [f"{label} {figure(rate)}" for rate in rates], padding=2, fontsize=8)
        axes.set(title=row, xlabel=f"{what}: {figure(limit)}", xticks=[], ylim=(len(results) - 0.3, -0.3))
        axes.set_yticks(places + 0.2, results)
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, metadata={"Date": None, "Creator": None})
