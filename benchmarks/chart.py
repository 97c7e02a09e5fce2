"""The README's chart."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .harness import figure


def draw(path: str, results: dict[str, dict[str, Any]], panels: list[str], pipelined: str) -> None:
    """A panel for each of these rows of the results. The row `pipelined` has only puts."""
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwell", "font.size": 9})
    chart, places = Figure((10, 3.1), layout="constrained"), np.arange(len(results))
    colours = ["#2563eb" if name.startswith("Shardwell") else "#6b7280" for name in results]
    *pairs, last = chart.subplots(1, len(panels) + 1, sharey=True, width_ratios=[3] * len(panels) + [2])
    for axes, row in zip(pairs, panels, strict=True):
        for call, (label, opacity) in enumerate([("put", 0.55), ("get", 1)]):
            rates = [rows[row][call] for rows in results.values()]
            bars = axes.barh(places + 0.4 * call, rates, 0.38, color=colours, alpha=opacity)
            axes.bar_label(bars, [f"{label} {figure(rate)}" for rate in rates], padding=2, fontsize=8)
        axes.set(title=row)
    rates = [rows[pipelined] for rows in results.values()]
    bars = last.barh(places + 0.2, rates, 0.38, color=colours, alpha=0.55)
    last.bar_label(bars, [figure(rate) if rate else "" for rate in rates], padding=2, fontsize=8)
    last.set(title="By start_put")
    for axes in *pairs, last:
        axes.set(xticks=[], ylim=(len(results) - 0.3, -0.3))
        axes.set_yticks(places + 0.2, results)
        axes.margins(x=0.35)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, metadata={"Date": None, "Creator": None})
