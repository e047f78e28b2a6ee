"""Draw the manual's charts from `--json` runs: `python -m benchmarks.charts --waste POOL.json`, and so on."""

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
    "resident": "#777777",
    "diffusers": "#e09f3e",
    "FlexTensor": "#2e8b57",
    "accelerate": "#d1495b",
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


def budget(results):
    figure, panels = plt.subplots(2, 3, figsize=(10, 6), sharex=True, layout="constrained")
    for row_of_panels, model in zip(panels, ("llama", "flux"), strict=True):
        rows = results[model]
        for axes, step in zip(row_of_panels, [name for name in rows[0] if "tokens" in name], strict=True):
            for name, style in (
                ("dnnl_mem", "o-"),
                ("FlexTensor", "x--"),
                ("diffusers", "s"),
                ("accelerate", "v"),
                ("resident", "*"),
            ):
                points = [(row["device GB"], 1e3 / row[step]) for row in rows if row["runner"] == name]
                axes.plot(*zip(*points, strict=True), style, label=name, color=COLOURS[name])
            axes.set_ylim(bottom=0)
            axes.set_title(f"{model.title()}, tokens: {int(step.split()[0]):,}")
        row_of_panels[0].set_ylabel("steps a second")
    for axes in panels[-1]:
        axes.set_xlabel("device memory, GB")
    panels[0][0].legend(frameon=False)
    figure.suptitle(f"Models of 7 GB under a budget on {results['device']}; higher is better")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    charts = {waste: "pool", speed: "transfers", budget: "offload"}
    for draw, benchmark in charts.items():
        parser.add_argument(f"--{draw.__name__}", type=Path, help=f"the results of benchmarks.{benchmark}")
    arguments = parser.parse_args()
    plt.rcParams.update(
        {
            "svg.fonttype": "none",
            "svg.hashsalt": "dnnl_mem",
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    )
    for draw in charts:
        if source := getattr(arguments, draw.__name__):
            draw(json.loads(source.read_text())).savefig(
                DOCS / f"{draw.__name__}.svg", metadata={"Date": None}
            )
