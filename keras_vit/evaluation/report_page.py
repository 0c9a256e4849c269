"""What `report.html` shows. Every list is cut short, so the page's size does not grow with the data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_vit._utils.text import path_cell, shell_word
from keras_vit.evaluation import pages
from keras_vit.evaluation.answers import Allowance
from keras_vit.evaluation.metrics import Metrics
from keras_vit.inspection.heat_maps import heat_maps_of
from keras_vit.inspection.overlay import on_photo, painted
from keras_vit.models import describe

_PICTURES, _MOST_HEAT_MAPS, _HEAT_MAP_SIDE = 12, 100, 320
_SETS, _IN_A_SET, _UNKNOWN = 8, 4, 6
_IN_THE_MATRIX, _IN_THE_TABLE, _CONFUSIONS = 20, 30, 8


def render(
    report: Metrics,
    values: Mapping[str, Any],
    images: list[dict[str, Any]],
    model: Any,
    heat_maps: int,
    flags: Sequence[str],
    facts: Mapping[str, Any],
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

    def of_set(members: list[int]) -> dict[str, Any]:
        by_label: dict[str, list[int]] = {}
        for index in members:
            by_label.setdefault(str(images[index]["label"]), []).append(index)
        # The first of each label come before any second.
        turns = sorted((turn, index) for each in by_label.values() for turn, index in enumerate(each))
        labels = [(images[each[0]]["label"], len(each)) for each in by_label.values()]
        return {"size": len(members), "labels": labels, "shown": [i for _, i in turns[:_IN_A_SET]]}

    sets = sorted(map(of_set, duplicate_sets(report)), key=lambda each: len(each["labels"]) == 1)
    # A class without images has no F1, and sorts last. It is listed for its false alarms.
    present = np.flatnonzero([each["support"] + each["false_alarms"] for each in values["classes"]])
    weakest = present[np.argsort(report.f1[present], kind="stable")]
    farthest = [] if report.distances is None else np.argsort(-report.distances).tolist()
    unknown = farthest[: np.sum(~report.known)]
    return pages.fill(
        "report.html.jinja",
        values,
        facts=facts,
        mistakes=list(mistakes.values()),
        suspects=[card(index) for index in report.suspects[:_PICTURES].tolist()],
        strangers=[card(index) for index in unknown[:_UNKNOWN]],
        sets=[each | {"cards": [card(index) for index in each["shown"]]} for each in sets[:_SETS]],
        cropped=photos.cropped,
        unknown_images=len(unknown),
        differing_sets=sum(len(each["labels"]) > 1 for each in sets),
        present=len(present),
        listed=(present if len(present) <= _IN_THE_TABLE else weakest[:_IN_THE_TABLE]).tolist(),
        mean_confidence=float(answers.confidence.mean()),
        command=_command(report, model, images, flags),
        answer_flag="--top 1" if report.threshold is None else f"--threshold {report.threshold}",
        cross_validated=report.allowance != Allowance(),
        **({} if report.multi_label else _confusions(report)),
    )


def _command(report: Metrics, model: Any, images: list[dict[str, Any]], flags: Sequence[str]) -> str | None:
    """The start of a command on the images' folder; `None` if it would take these scores for a softmax's."""
    described = model and describe(model)
    if report.multi_label and described and described.classes > 1 and not described.multi_label:
        return None
    try:
        folder = os.path.commonpath([os.path.dirname(each["image"]) for each in images])
    except ValueError:  # Some paths are absolute, or on other drives.
        folder = ""
    is_named = os.path.basename(folder) and os.path.isdir(folder)
    words = ["keras-vit", "classify", path_cell(folder) if is_named else "PHOTOS", *flags]
    return " ".join(map(shell_word, words))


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
    rows = {i: [cells.get((i, j), 0) for j in columns] for i in columns}
    return {"confusions": wrong[:_CONFUSIONS].tolist(), "matrix": rows, "columns": columns, "whole": whole}
