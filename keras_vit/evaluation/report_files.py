"""A report's three files: JSON for programs, CSV for spreadsheets and a page for people."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit._utils.text import csv_file, name_cell, path_cell
from keras_vit.evaluation import report_page
from keras_vit.evaluation.answers import LEVEL
from keras_vit.evaluation.metrics import Metrics
from keras_vit.storage.outputs import Location, Output
from keras_vit.storage.run import REPORT_FILES

FORMAT = 1


def claim(folder: Location, overwrite: bool, inputs: Iterable[Location | None] = ()) -> Output:
    return Output(folder, REPORT_FILES[::-1], "an evaluation", overwrite, inputs)  # The page first.


def write(
    output: Output,
    values: Mapping[str, Any],
    facts: Mapping[str, Any],
    rows: Iterable[Sequence[object]],
    page: Callable[..., str],
) -> Path:
    """`page(facts=)` gives the HTML."""
    if taken := [key for key in facts if key in values]:
        raise ValueError(f"facts has the key {taken[0]!r}, which the report itself fills; rename it.")
    try:
        facts = json.loads(json.dumps(dict(facts), allow_nan=False, default=lambda x: x.tolist()))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"facts must hold only JSON values, and no NaN ({error}).") from error
    contents = {
        "report.json": json.dumps({"format": FORMAT, **facts, **values}, allow_nan=False).encode(),
        "predictions.csv": csv_file(rows),
        "report.html": page(facts=facts).encode(),
    }
    with output.writing() as stage:
        for name, content in contents.items():
            (stage / name).write_bytes(content)
    return output.folder / "report.html"


def entries_of(report: Metrics) -> list[dict[str, Any]]:
    """What is said of each image, wherever it is listed."""
    answers = report.answers

    def named(classes: np.ndarray) -> str | list[str]:
        names = [report.class_names[each] for each in classes]
        return names if report.multi_label else names[0]

    return [
        {
            "index": index,
            "image": f"image {index}" if report.dataset is None else report.dataset.source(index),
            "label": named(answers.labels.of(index)),
            "prediction": named(answers.predictions.of(index)),
            "confidence": float(f"{answers.confidence[index]:.6g}"),
            "label_probability": float(f"{answers.label_probability[index]:.6g}"),
        }
        for index in range(report.images)
    ]


def values_of(report: Metrics, images: list[dict[str, Any]], note: str) -> dict[str, Any]:
    bins, sets = report.answers.calibration(), report_page.duplicate_sets(report)
    gap = sum(each["images"] * abs(each["accuracy"] - each["confidence"]) for each in bins)
    copies = [[images[index]["image"] for index in each] for each in sets]
    return report.to_dict() | {
        "interval_level": LEVEL,
        "groups": len(np.unique(report.groups)),
        "note": note,
        "calibration_error": gap / report.images,
        "calibration": bins,
        "coverage": report.answers.coverage(report.known),
        "likely_wrong_labels": [images[index] for index in report.suspects],
        "duplicates": None if report.duplicates is None else copies,
    }


def rows_of(report: Metrics, images: list[dict[str, Any]]) -> Iterator[Sequence[object]]:
    def cell(names: str | list[str]) -> str:
        return name_cell(names) if isinstance(names, str) else "|".join(map(name_cell, names))

    ranks = {index: rank for rank, index in enumerate(report.suspects.tolist(), 1)}
    numbered = list(enumerate(report_page.duplicate_sets(report), 1))
    conflict = {number: len({str(images[i]["label"]) for i in each}) > 1 for number, each in numbered}
    sets = {i: (number, int(conflict[number])) for number, each in numbered for i in each}
    data, known, figures = report.dataset, report.known, ("confidence", "label_probability")
    more = "suspect_rank", "group", "duplicate_set", "label_conflict", "unknown"
    yield "image", "label", "prediction", "correct", *figures, *more
    for index, image in enumerate(images):
        group = "" if data is None or data.groups is None else data.group_names[data.groups[index]]
        yield (
            *(path_cell(image["image"]), cell(image["label"]), cell(image["prediction"])),
            *(int(index not in ranks), *(image[key] for key in figures)),
            *(ranks.get(index, ""), name_cell(group), *sets.get(index, ("", ""))),
            "" if report.distances is None else int(not known[index]),
        )
