"""Draws the chart of benchmarks/optimize.py's results.

python benchmarks/optimize_chart.py results.json docs/optimize.svg
"""

import argparse
import json

from matplotlib import rc_context
from matplotlib.figure import Figure

TITLES = {
    "sd15_unet": "SD 1.5 UNet step",
    "sdxl_unet": "SDXL UNet step",
    "vae": "VAE decode, 512 px",
    "clip": "CLIP-L text",
    "pipeline": "SD 1.5, 512 px, 25 steps",
}
COLOURS = {
    "eager": "#b8bec7",
    "graph only": "#b8bec7",
    "torch.compile": "#6b7480",
    "opbuild": "#1769d2",
}


def panels(models):
    """Yield each panel's title, unit and bars."""
    for name, ways in models.items():
        yield TITLES[name], "ms", {way: each["ms"] for way, each in ways.items() if "ms" in each}
    if ways := models.get("sd15_unet"):
        cold = {way: each["cold_s"] for way, each in ways.items() if "cold_s" in each}
        yield "SD 1.5 UNet, cold start", "s", cold


def draw(results):
    charts = list(panels(results["models"]))
    rows = (len(charts) + 2) // 3
    figure = Figure(figsize=(10, 0.4 + 1.55 * rows), layout="constrained", facecolor="white")
    for index, (title, unit, bars) in enumerate(charts):
        axes = figure.add_subplot(rows, 3, index + 1)
        drawn = axes.barh(list(bars), list(bars.values()), color=[COLOURS[way] for way in bars])
        axes.bar_label(
            drawn, [f"{float(f'{value:.3g}'):g} {unit}" for value in bars.values()], padding=3
        )
        axes.set(xlim=(0, 1.35 * max(bars.values())), ylim=(len(COLOURS) - 0.5, -0.5), xticks=[])
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Lower is better. {results['machine']}.", fontsize=8)
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", help="the file that optimize.py --json wrote")
    parser.add_argument("chart", help="an .svg or .png file to write")
    options = parser.parse_args(arguments)
    with open(options.results) as file, rc_context({"font.size": 9, "svg.hashsalt": "opbuild"}):
        draw(json.load(file)).savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
