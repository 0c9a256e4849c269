"""The table and the paper's plot of a study's results."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_vit._utils.text import as_table
from keras_vit.inspection import plots
from keras_vit.training.workflows.sweeps import Runs

# Each row is a run's name and series, and under "seeds" what `carry_out` gave for each seed.
Rows = list[dict[str, Any]]
_AXES = {"data_size": ("images", "Pre-training images"), "compute": ("flops", "Pre-training FLOPs")}


def _runs(row: dict[str, Any], key: str = "accuracy") -> Runs | None:
    values = tuple(each[key] for each in row["seeds"])
    return None if None in values else Runs(values)


def table(rows: Rows) -> str:
    lines: list[Any] = [("run", "images", "FLOPs", "pre-training task, %", "transfer, %")]
    for row in rows:
        first = row["seeds"][0]
        figures = _runs(row, "upstream_accuracy") or "-", _runs(row)
        lines.append((row["name"], f"{first['images']:,}", f"{first['flops']:.2g}", *figures))
    return as_table(lines)


def plot(study: str, rows: Rows, measure: str) -> Any:
    """Figure 4, Figure 5, or bars for section 4.6. A dot is one seed."""
    figure = plots.new_figure(4.8, 3.4)
    from matplotlib.ticker import EngFormatter, LogLocator

    axes = figure.subplots()
    for series in dict.fromkeys(row["series"] for row in rows):
        members = [row for row in rows if row["series"] == series]
        y = 100 * np.array([[each["accuracy"] for each in row["seeds"]] for row in members])
        if study in _AXES:
            x = np.array([row["seeds"][0][_AXES[study][0]] for row in members], "float64")
            order = x.argsort()
            (line,) = axes.plot(x[order], y.mean(axis=1)[order], marker="o", label=series)
            axes.plot(x, y, ".", color=line.get_color(), alpha=0.4)
        else:
            axes.bar(series, y.mean(), alpha=0.6)
            axes.plot([series] * y.size, y.ravel(), "k.")
    if study in _AXES:
        axes.set(xscale="log", xlabel=_AXES[study][1])
        axes.tick_params(axis="x", which="minor", labelbottom=False)  # They would overlap.
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend()
    axes.set_ylabel(f"{measure} (%)")
    return figure
