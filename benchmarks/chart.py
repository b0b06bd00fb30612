"""Draws docs/speed.png from the table in docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = r"^\| ([^|]+) \| [\d.]+ m?s \| ([\d.]+)\N{MULTIPLICATION SIGN} ([^|]+) \|"

if __name__ == "__main__":
    rows = re.findall(ROW, (DOCS / "benchmarks.md").read_text(), re.MULTILINE)[::-1]
    axes = Figure((7, 7.5), layout="constrained").subplots()
    ratios = [float(ratio) for _, ratio, _ in rows]
    # Bars start at 1 on a log scale, so that a loss shows as plainly as a win.
    colours = ["C0" if ratio >= 1 else "C3" for ratio in ratios]
    bars = axes.barh([name for name, _, _ in rows], [x - 1 for x in ratios], left=1, color=colours)
    for bar, (_, ratio, peer) in zip(bars, rows, strict=True):
        place = 1.1 * max(float(ratio), 1), bar.get_center()[1]
        axes.text(*place, f"{ratio}x {peer}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.15, 900), xlabel="speed over the fastest peer, on two CPU cores")
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [str(x) for x in ticks])
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(DOCS / "speed.png", dpi=100)
