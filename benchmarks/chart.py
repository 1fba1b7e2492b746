"""Draws the chart of docs/performance.md from that page's first table: python -m benchmarks.chart"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
#: A row's case, what it is held against, and the ratio.
_ROW = re.compile(r"(?m)^\| ([^|]+) \| ([^|]+) \| \**([\d.]+)×")


def draw(page):
    first_table = re.search(r"(?m)(^\|.*\n)+", page.replace("`", ""))[0]
    rows = _ROW.findall(first_table)[::-1]
    figure = Figure(figsize=(8.5, 0.46 * len(rows) + 0.7), layout="constrained")
    axes = figure.subplots()
    names = [f"{case}\nagainst {rival}" for case, rival, _ in rows]
    bars = axes.barh(names, [float(ratio) for *_, ratio in rows], 0.62, color="#2b6cb0")
    axes.bar_label(bars, [f"{ratio}×" for *_, ratio in rows], padding=4)
    axes.axvline(1, color="#dd6b20", linestyle="--", linewidth=1.2)
    axes.set_xlabel("nbloader's rate over the other's; the dashed line is a draw")
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.margins(x=0.11, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    draw((DOCS / "performance.md").read_text(encoding="utf-8")).savefig(DOCS / "images/speed.png", dpi=110)
