"""Results as plots."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.speed.case import OURS

Rows = list[dict[str, Any]]


def _grouped(rows: Rows, title: str) -> dict[str, Rows]:
    groups: dict[str, Rows] = {}
    for row in rows:
        groups.setdefault(title.format(name=row["name"], **row["case"]), []).append(row)
    return groups


def _colour(row: dict[str, Any]) -> str:
    return "C0" if row["case"]["library"] == OURS else "0.55"


def bars(rows: Rows, path: Path) -> None:
    groups = _grouped(rows, "{work}: {model}, {size} px")
    figure = Figure((7, len(groups) + 0.25 * len(rows)), layout="constrained")
    for axes, (title, group) in zip(
        figure.subplots(len(groups), squeeze=False).flat, groups.items(), strict=True
    ):
        for row in sorted(group, key=lambda row: row["images_per_second"]):
            rate, (low, high) = row["images_per_second"], row["spread"]
            axes.barh(row["name"], rate, xerr=[[rate - low], [high - rate]], color=_colour(row))
        axes.set(title=title, xlabel="Images per second: median and range")
    figure.savefig(path, dpi=110)


def against_resolution(rows: Rows, path: Path) -> None:
    """As the paper's figure 12, with the memory of one batch in place of the largest batch that fits."""
    figure = Figure((9, 3.4), layout="constrained")
    speed, memory = figure.subplots(1, 2)
    for title, group in _grouped(rows, "{model} ({name}, {work})").items():
        sizes = [row["case"]["size"] for row in group]
        speed.plot(sizes, [row["images_per_second"] for row in group], "o-", label=title)
        memory.plot(sizes, [row["peak_gb"] for row in group], "o-")
    speed.set(xlabel="Input size, px", ylabel="Images per second", yscale="log")
    memory.set(xlabel="Input size, px", ylabel="Peak memory, GB", ylim=(0, None))
    speed.legend(fontsize=7)
    figure.savefig(path, dpi=110)
