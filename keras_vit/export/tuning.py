"""The search for the fastest export that still answers as the model does, and its record."""

from __future__ import annotations

import dataclasses
import math
import statistics
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from keras_vit.export import checking, onnx_merging, onnx_writer, quantizing
from keras_vit.export.agreement import Agreement, as_rows, count_changes
from keras_vit.models import describe
from keras_vit.runtimes import format_of, load_exported, sessions
from keras_vit.runtimes.description import Description
from keras_vit.tables import as_table

MAX_PHOTOS = 1024
_MIN_PHOTOS, _CALIBRATION_PHOTOS, _BATCH_SIZE = 4, 16, 8
_NO_CLOSE_CALLS = (
    "The model is sure of nearly all these photos. If it was trained on them, many more answers can change "
    "on new photos; tune on photos that it was not trained on."
)


@dataclass(frozen=True)
class Candidate:
    """One export that tuning tried.

    Attributes:
        precision: `"float32"`, `"bfloat16"`, `"int8"` or `"int8+bfloat16"`.
        merging: The tokens that each block merges; empty for none.
        images_per_second: On this machine, at batch 8.
        agreement: Its scoring stops once too many answers have changed, or it proves too slow.
        qualifies: Whether it was run on every photo, and agreed often enough.
    """

    precision: str
    merging: tuple[int, ...]
    images_per_second: float
    agreement: Agreement
    qualifies: bool


@dataclass(frozen=True)
class Tuning:
    """What tuning tried and chose. It prints as a table and a verdict.

    Attributes:
        target: The agreement that was asked for.
        calibration_photos: How many photos were set aside for calibration, and so not compared.
        enough_photos: Whether the others are enough to show such a rate.
        close_calls: False if a classifier is sure of nearly all of them, as it is of its training photos.
        candidates: In the order they were tried; the first is the exact model.
        chosen: The fastest that qualifies.
    """

    target: float
    calibration_photos: int
    enough_photos: bool
    close_calls: bool
    candidates: tuple[Candidate, ...]
    chosen: Candidate

    def __str__(self) -> str:
        exact, best = self.candidates[0], self.chosen
        slower = [each for each in self.candidates if each.images_per_second <= best.images_per_second]
        rows = [("Precision", "Tokens merged", "Images/s", "Speed", "Changed", "Verdict")] + [
            (
                each.precision,
                _counts(each.merging) or "none",
                f"{each.images_per_second:.1f}",
                f"{each.images_per_second / exact.images_per_second:.2f}x",
                f"{each.agreement.changed} of {each.agreement.photos}",
                "chosen" if each is best else "slower" if each in slower else "differs too much",
            )
            for each in sorted(self.candidates, key=lambda each: each.images_per_second)
        ]
        speed = best.images_per_second / exact.images_per_second
        verdict = (
            f"Nothing faster qualifies at {100 * self.target:g}% agreement, so the export is the exact model."
            if best is exact
            else f"Chose {_name(best.precision, best.merging)}, which is {speed:.1f} times as fast as the "
            "exact export on this machine."
        )
        doubt = [] if self.enough_photos else [_too_few(exact.agreement.photos, self.target)]
        doubt += [] if self.close_calls else [_NO_CLOSE_CALLS]
        return "\n".join([as_table(rows), verdict, *doubt])


def _needed(target: float) -> int:
    """The rule of three: no change among n photos shows, with 95% confidence, a rate of 1 - 3 / n."""
    return math.ceil(round(3 / max(1 - target, 0.003), 6))


def _too_few(compared: int, target: float) -> str:
    return (
        f"The {compared} photos that are compared are too few to tell whether {100 * target:g}% of answers "
        f"agree; tune on at least {_needed(target) + _CALIBRATION_PHOTOS:,} different photos."
    )


def usable_photos(photos: np.ndarray, target: float) -> np.ndarray:
    """Without copies, which would count twice, or be both calibrated on and compared."""
    photos = photos[list({hash(photo.tobytes()): index for index, photo in enumerate(photos)}.values())]
    if len(photos) < _MIN_PHOTOS:
        raise ValueError(
            f"There are too few different photos to tune on, only {len(photos)}; "
            f"give at least {_needed(target) + _CALIBRATION_PHOTOS:,}."
        )
    return photos


def write(
    model: keras.Model,
    description: Description,
    path: Path,
    photos: np.ndarray,
    target: float,
    progress: bool,
) -> Tuning:
    """Write each candidate to `path` in turn, and last the best."""
    if openvino := format_of(path) == "openvino":
        sessions.import_runtime("nncf")  # If it is missing, say so before the work.
    aside = min(_CALIBRATION_PHOTOS, len(photos) // 4)
    if not (enough := len(photos) - aside >= _needed(target)):
        warnings.warn(_too_few(len(photos) - aside, target), stacklevel=3)

    search = _Search(model, description, path, photos[aside:], target, progress)
    search.say("Converting the model.")
    exact = onnx_writer.convert(model, description.input, path.parent, fold=True)
    search.graphs["float32"] = exact
    search.score("float32", ())
    if not (close_calls := checking.has_close_calls(model, search.exact)):
        warnings.warn(_NO_CLOSE_CALLS, stacklevel=3)
    search.say(f"Calibrating on {aside} photos.")
    smooth, products = quantizing.prepare(exact, photos[:aside], convolutions=openvino)
    if products:
        search.graphs["int8"] = (
            quantizing.calibrated(smooth, photos[:aside], products, search.full_range)
            if openvino
            else quantizing.dynamic(smooth, path.parent, products, search.full_range)
        )
    halves = openvino and sessions.has_bfloat16()
    # From the fastest to the slowest, since what the first reaches rules out most of the others.
    for precision in ("int8+bfloat16", "int8", "bfloat16", "float32"):
        if (products or "int8" not in precision) and (halves or "bfloat16" not in precision):
            search.climb(precision)
    best = search.best
    found = Tuning(target, aside, enough, close_calls, tuple(search.tried.values()), best)
    graph, description = search.build(best.precision, best.merging)
    onnx_writer.save(graph, dataclasses.replace(description, tuning=dataclasses.asdict(found)), path)
    return found


class _Search:
    """The model is converted once and quantised once. A candidate only adds merges to one of those graphs."""

    def __init__(
        self,
        model: keras.Model,
        description: Description,
        path: Path,
        photos: np.ndarray,
        target: float,
        progress: bool,
    ) -> None:
        self.model, self.photos, self.path, self.progress = model, photos, path, progress
        self.described, self.allowed = describe(model), math.floor((1 - target) * len(photos) + 1e-9)
        self.description, self.full_range = description, not sessions.int8_may_overflow()
        self.schedules = onnx_merging.schedules(model)
        self.graphs: dict[str, Any] = {}
        self.tried: dict[tuple[str, tuple[int, ...]], Candidate] = {}
        self.differing: list[Candidate] = []
        self.exact: Any = None

    @property
    def best(self) -> Candidate:
        qualified = (each for each in self.tried.values() if each.qualifies)
        return max(qualified, key=lambda each: each.images_per_second)

    def say(self, text: str) -> None:
        if self.progress:
            print(text, file=sys.stderr, flush=True)

    def climb(self, precision: str) -> None:
        """Bisect for the most merging that qualifies, among the schedules that could beat the best so far."""
        if (unmerged := self.tried.get((precision, ())) or self.score(precision, ())) in self.differing:
            return
        ladder = [
            merging
            for merging, work in self.schedules.items()
            if unmerged.images_per_second / work > self.best.images_per_second
        ]
        while ladder:
            middle = (len(ladder) - 1) // 2
            differs = self.score(precision, ladder[middle]) in self.differing
            ladder = ladder[:middle] if differs else ladder[middle + 1 :]

    def build(self, precision: str, merging: tuple[int, ...]) -> tuple[Any, Description]:
        int8 = "int8" in precision
        graph = self.graphs["int8" if int8 else "float32"]
        return onnx_merging.merged(graph, self.model, merging, guided=True), dataclasses.replace(
            self.description,
            quantize="int8" if int8 else None,
            bfloat16="bfloat16" in precision,
            needs_vnni=int8 and self.full_range,
        )

    def score(self, precision: str, merging: tuple[int, ...]) -> Candidate:
        """Run a candidate on the photos until it is done, has changed too many answers, or is too slow."""
        onnx_writer.save(*self.build(precision, merging), self.path)
        file, title = load_exported(self.path), _name(precision, merging)
        if self.exact is None:  # It stands in for the model from here on.
            checking.compare(self.model, file, self.photos)
        file.predict_on_batch(self.photos[:_BATCH_SIZE])
        rows, rates, differs, slow = [], list[float](), False, False
        starts = range(0, len(self.photos), _BATCH_SIZE)
        with tqdm(starts, title, unit="batch", leave=False, disable=None if self.progress else True) as bar:
            for start in bar:
                batch, began = self.photos[start : start + _BATCH_SIZE], time.perf_counter()
                outputs = file.predict_on_batch(batch)
                if len(batch) == _BATCH_SIZE or not rates:
                    rates.append(len(batch) / (time.perf_counter() - began))
                rows.append(as_rows(outputs))
                if self.exact is not None:
                    differs = self._differs(np.vstack(rows))
                    slow = len(rates) >= 3 and max(rates) < 0.9 * self.best.images_per_second
                if differs or slow:
                    break
        found = np.vstack(rows)
        self.exact = found if self.exact is None else self.exact
        agreement = count_changes(self.described, self.exact, found)
        qualifies = not differs and len(found) == len(self.photos)
        candidate = Candidate(precision, merging, statistics.median(rates), agreement, qualifies)
        self.tried[precision, merging] = candidate
        self.differing += [candidate] * differs
        self.say(
            f"{title}: {candidate.images_per_second:.1f} images a second, "
            f"{agreement.changed} of {agreement.photos} answers changed."
        )
        return candidate

    def _differs(self, found: np.ndarray) -> bool:
        done = len(found) == len(self.photos)
        # Photos of one class would agree with almost anything.
        if done and not checking.relative_error(self.model, self.exact, found) <= checking.INT8_LIMIT:
            return True
        # A photo's nearest neighbour may be the last one.
        known = done or self.described.output != "features"
        return known and count_changes(self.described, self.exact, found).changed > self.allowed


def _name(precision: str, merging: tuple[int, ...]) -> str:
    return precision + (f" with {_counts(merging)} tokens merged" if merging else "")


def _counts(merging: tuple[int, ...]) -> str:
    return "+".join(str(count) for count in merging if count)
