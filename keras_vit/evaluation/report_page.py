"""What `report.html` shows. Every list is cut short, so the page's size does not grow with the data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_vit.evaluation import pages
from keras_vit.evaluation.metrics import Metrics
from keras_vit.inspection.heat_maps import heat_maps_of
from keras_vit.inspection.overlay import on_photo, painted
from keras_vit.models import describe

_PICTURES, _MOST_HEAT_MAPS, _HEAT_MAP_SIDE = 12, 100, 320
_SETS, _IN_A_SET = 8, 4
_IN_THE_MATRIX, _IN_THE_TABLE, _CONFUSIONS = 20, 30, 8


def render(
    report: Metrics,
    values: Mapping[str, Any],
    images: list[dict[str, Any]],
    facts: Mapping[str, Any],
    model: Any,
    heat_maps: int,
) -> str:
    """`values` are those of `report.json`, and `images` has an entry for each image."""
    answers, data = report.answers, report.dataset
    photos = pages.Pictures(data, model)
    spec = photos.spec

    def card(index: int) -> dict[str, Any]:
        disputed = report.class_names[answers.disputed[index]]
        return images[index] | {"picture": photos.jpeg(index), "disputed": disputed}

    worst = answers.mistakes(-answers.confidence)[: min(max(heat_maps, _PICTURES), _MOST_HEAT_MAPS)].tolist()
    mistakes = {index: card(index) for index in worst}
    pictures = {
        i: pages.scaled(x, _HEAT_MAP_SIDE) for i in worst[:heat_maps] if spec and (x := photos.photo(i))
    }
    if pictures and spec and data is not None:
        weights = np.equal.outer(answers.disputed[list(pictures)], range(len(report.class_names))) * 1.0
        if not report.multi_label:  # Only what sets a class apart from the others decides.
            weights -= weights.mean(axis=1, keepdims=True)
        # A lone sigmoid scores the second of two classes.
        grids = heat_maps_of(model, data.subset(list(pictures)), weights[:, -describe(model).classes :])
        for (index, picture), grid in zip(pictures.items(), grids, strict=True):
            blank = np.zeros((picture.height, picture.width, spec.channels), "uint8")
            mistakes[index]["heat"] = pages.as_jpeg(painted(picture, on_photo(model, blank, grid)))

    sets = duplicate_sets(report)
    differ = [len({str(images[index]["label"]) for index in each}) > 1 for each in sets]
    shown_sets = [
        {"size": len(sets[i]), "differ": differ[i], "cards": [card(x) for x in sets[i][:_IN_A_SET]]}
        for i in sorted(range(len(sets)), key=lambda i: not differ[i])[:_SETS]
    ]
    present = np.flatnonzero(report.support + (report.confusion[:, 0, 1] if report.multi_label else 0))
    weakest = present[np.argsort(report.f1[present], kind="stable")]
    return pages.fill(
        "report.html.jinja",
        values,
        facts=facts,
        mistakes=list(mistakes.values()),
        suspects=[card(index) for index in report.suspects[:_PICTURES].tolist()],
        sets=shown_sets,
        differing_sets=sum(differ),
        present=len(present),
        listed=(present if len(present) <= _IN_THE_TABLE else weakest[:_IN_THE_TABLE]).tolist(),
        mean_confidence=float(answers.confidence.mean()),
        **({} if report.multi_label else _confusions(report)),
    )


def duplicate_sets(report: Metrics) -> list[list[int]]:
    """The positions in each set of two or more near-duplicates."""
    sets: dict[int, list[int]] = {}
    for index, number in enumerate([] if report.duplicates is None else report.duplicates.tolist()):
        sets.setdefault(number, []).append(index)
    return [each for each in sets.values() if len(each) > 1]


def _confusions(report: Metrics) -> dict[str, Any]:
    """The commonest confusions, and the matrix: of many classes, of those in the commonest confusions."""
    counts = report.confusion_counts
    wrong = counts[counts[:, 0] != counts[:, 1]]
    wrong = wrong[np.argsort(-wrong[:, 2], kind="stable")]
    ranked = list(dict.fromkeys([*wrong[:, :2].ravel().tolist(), *counts[:, 0].tolist()]))
    whole = len(ranked) <= _IN_THE_MATRIX
    columns = sorted(ranked) if whole else ranked[:_IN_THE_MATRIX]
    cells = {(true, guess): count for true, guess, count in counts.tolist()}
    rows = {i: [cells.get((i, j), 0) for j in columns] for i in columns if report.support[i]}
    return {"confusions": wrong[:_CONFUSIONS].tolist(), "matrix": rows, "columns": columns, "whole": whole}
