"""Draws the chart of docs/performance.md from that page's first table: python -m benchmarks.chart"""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
#: A row's recipe, and its ratios with no cache and from memory.
_ROW = re.compile(r"(?m)^\| ([^|]+) \|[^|]+\| ([\d.]+)× \| ([\d.]+)× \|")
_BARS = {"no cache": ("#7fb0dc", -0.2), "from memory": ("#1f5a99", 0.2)}


def draw(page):
    first_table = re.search(r"(?m)(^\|.*\n)+", page.replace("`", ""))[0]
    names, *columns = zip(*_ROW.findall(first_table), strict=True)
    figure = Figure(figsize=(8, 0.46 * len(names) + 0.7), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(names))
    for ratios, (label, (colour, offset)) in zip(columns, _BARS.items(), strict=True):
        bars = axes.barh(places + offset, list(map(float, ratios)), 0.38, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio}×" for ratio in ratios], padding=4, fontsize=9)
    axes.set_yticks(places, names)
    axes.invert_yaxis()
    axes.axvline(1, color="#dd6b20", linestyle="--", linewidth=1.2)
    axes.set_xlabel("nbloader's rate over that of ImageFolder and DataLoader, which is the dashed line")
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


if __name__ == "__main__":
    draw((DOCS / "performance.md").read_text(encoding="utf-8")).savefig(DOCS / "images/speed.png", dpi=110)
