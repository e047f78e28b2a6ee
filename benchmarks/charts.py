"""Draw the manual's charts: `python -m benchmarks.charts POOL.json TRANSFERS.json`, from `--json` runs."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = {
    "dnnl_mem": "#0b5cad",
    "dnnl_mem segments": "#7fb2e5",
    "torch": "#d1495b",
    "torch expandable": "#eda4ad",
    "CuPy": "#2e8b57",
    "pinned": "#777777",
}


def waste(results):
    rows, names = results["waste"], ["dnnl_mem", "torch expandable", "dnnl_mem segments", "torch"]
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for place, name in enumerate(names):
        positions = [trace + (place - 1.5) * 0.2 for trace in range(len(rows))]
        bars = axes.bar(
            positions, [100 * (row[name] - 1) for row in rows], 0.19, label=name, color=COLOURS[name]
        )
        axes.bar_label(bars, fmt="%.1f")
    axes.set_xticks(range(len(rows)), [row["trace"] for row in rows])
    axes.set(
        ylabel="reserved beyond the peak requested, %", title=f"Waste on {results['device']}; lower is better"
    )
    axes.legend(frameon=False)
    return figure


def speed(results):
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    for axes, section, title in zip(
        panels, ("up", "down"), ("To the device", "To an existing array"), strict=True
    ):
        rows = results[section]
        for name, style in (("pinned", ":"), ("torch", "o-"), ("CuPy", "x--"), ("dnnl_mem", "o-")):
            sizes, speeds = [row["size"] for row in rows], [row[name] for row in rows]
            axes.plot(sizes, speeds, style, label=name, color=COLOURS[name], markersize=4)
        axes.set_title(title)
        axes.tick_params("x", rotation=60)
    panels[0].set_ylabel("GB/s")
    panels[0].legend(frameon=False)
    figure.suptitle(f"Ordinary NumPy arrays on {results['device']}")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", type=Path)
    parser.add_argument("transfers", type=Path)
    arguments = parser.parse_args()
    plt.rcParams.update(
        {
            "svg.fonttype": "none",
            "svg.hashsalt": "dnnl_mem",
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    )
    for draw, source in ((waste, arguments.pool), (speed, arguments.transfers)):
        draw(json.loads(source.read_text())).savefig(DOCS / f"{draw.__name__}.svg", metadata={"Date": None})
