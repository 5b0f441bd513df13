"""Draws one chart of the results of optimize_transformers.py and optimize.py, in the order given.

python benchmarks/optimize_chart.py transformers.json unets.json docs/optimize.svg
"""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

if __package__:
    from . import architectures, transformer_architectures
else:
    import architectures
    import transformer_architectures

TITLES = transformer_architectures.TITLES | architectures.TITLES
COLOURS = {
    "eager": "#b8bec7",
    "graph only": "#b8bec7",
    "torch.compile": "#6b7480",
    "opbuild": "#1769d2",
}
_COLUMNS = 5


def bars_of(ways, figure):
    return {way: ways[way][figure] for way in COLOURS if figure in ways.get(way, ())}


def _first(models):
    return TITLES[next(iter(models))].removesuffix(" step")


def panels(runs):
    """Yield each panel's title, unit and bars: every model's time, and the first one's start."""
    for run in runs:
        models = run["models"]
        for name, ways in models.items():
            yield TITLES[name], "ms", bars_of(ways, "ms")
        if run is runs[0]:
            yield (
                f"{_first(models)}, cold start",
                "s",
                bars_of(next(iter(models.values())), "cold_s"),
            )


def draw(runs):
    charts = list(panels(runs))
    rows = -(-len(charts) // _COLUMNS)
    figure = Figure(figsize=(13, 0.6 + 1.45 * rows), layout="constrained", facecolor="white")
    for index, (title, unit, bars) in enumerate(charts):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1)
        drawn = axes.barh(list(bars), list(bars.values()), color=[COLOURS[way] for way in bars])
        axes.bar_label(
            drawn, [f"{float(f'{value:.3g}'):g} {unit}" for value in bars.values()], padding=3
        )
        axes.set(xlim=(0, 1.6 * max(bars.values())), ylim=(len(COLOURS) - 0.5, -0.5), xticks=[])
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    machines = [f"From {_first(run['models'])} on: {run['machine']}." for run in runs]
    figure.supxlabel(" ".join(["Lower is better.", *machines]), fontsize=8)
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", nargs="+", type=Path, help="the files that --json wrote")
    parser.add_argument("chart", help="an .svg or .png file to write")
    options = parser.parse_args(arguments)
    runs = [json.loads(path.read_text()) for path in options.results]
    with rc_context({"font.size": 9, "svg.hashsalt": "opbuild"}):
        draw(runs).savefig(options.chart, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    main()
