"""Draws docs/speed.png from the table in docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = r"^\| ([^|]+) \| [\d.]+ m?s \| ([\d.]+)\N{MULTIPLICATION SIGN} ([^|]+) \|"

if __name__ == "__main__":
    rows = re.findall(ROW, (DOCS / "benchmarks.md").read_text(), re.MULTILINE)[::-1]
    axes = Figure((7, 7.5), layout="constrained").subplots()
    bars = axes.barh([name for name, _, _ in rows], [float(ratio) for _, ratio, _ in rows])
    axes.bar_label(bars, [f"{ratio}x {peer}" for _, ratio, peer in rows], padding=12)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.5)  # Room for the labels.
    axes.set(xlabel="speed over the fastest peer, on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(DOCS / "speed.png", dpi=100)
