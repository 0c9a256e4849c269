"""The search for the fastest export that still answers as the model does."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from keras_vit._utils.options import option
from keras_vit.export import checking, onnx_merging, onnx_writer, quantizing
from keras_vit.export.agreement import as_rows, count_changes, split
from keras_vit.export.tuning_result import Candidate, Tuning, name_of
from keras_vit.models import ModelDescription
from keras_vit.runtimes import Exported, format_of, load_exported, sessions
from keras_vit.runtimes.description import Description

# So many photos can show this agreement, and no higher one.
MAX_PHOTOS, MAX_AGREEMENT = 1024, 0.997
_CALIBRATION_PHOTOS, _BATCH_SIZE = 16, 8
_RISK = 0.1


def allowed_changes(photos: int, target: float) -> int:
    """The most changed answers that still show an agreement of `target`; -1 if the photos are too few.

    This is the exact binomial test: a file that agrees less often would pass in under one draw of ten.
    """
    changes = np.arange(photos)
    steps = np.log((photos - changes) / (changes + 1) * (1 - target) / target)
    chances = np.exp(photos * math.log(target) + np.cumsum([0, *steps]))
    return int((chances.cumsum() <= _RISK).sum()) - 1


def usable_photos(photos: np.ndarray, target: float) -> np.ndarray:
    """Without copies, which would count twice, or be both calibrated on and compared."""
    photos = photos[list({hash(photo.tobytes()): index for index, photo in enumerate(photos)}.values())]
    needed = next(count for count in itertools.count(4) if target ** (count - _set_aside(count)) <= _RISK)
    if len(photos) < needed:
        raise ValueError(
            f"There are too few different photos to tune on, only {len(photos)}. To show that "
            f"{100 * target:g}% of answers agree, give at least {needed:,} that are new to the model, "
            f"or lower {option('agreement')}."
        )
    return photos


def _set_aside(photos: int) -> int:
    return min(_CALIBRATION_PHOTOS, photos // 4)


def write(
    model: keras.Model,
    described: ModelDescription,
    description: Description,
    path: Path,
    photos: np.ndarray,
    target: float,
    progress: bool,
) -> Tuning:
    """Write each candidate to `path` in turn, and last the best."""
    if openvino := format_of(path) == "openvino":
        sessions.import_runtime("nncf")  # If it is missing, say so before the work.
    aside = _set_aside(len(photos))
    search = _Search(model, described, description, path, photos[aside:], target, progress)
    if openvino and sessions.int8_may_overflow():
        search.say("This CPU lacks AVX-512 VNNI, so an .onnx file may be much faster. Tune one as well.")
    search.say("Converting the model.")
    exact = onnx_writer.convert(model, description.input, path.parent, fold=True)
    search.graphs["float32"] = exact
    search.score("float32", ())
    search.say(f"Calibrating on {aside} photos.")
    smooth, products = quantizing.prepare(exact, photos[:aside], convolutions=openvino)
    if products:
        search.graphs["int8"] = (
            quantizing.calibrated(smooth, photos[:aside], products)
            if openvino
            else quantizing.dynamic(smooth, path.parent, products)
        )
    halves = openvino and sessions.has_bfloat16()
    # From the fastest to the slowest, since what the first reaches rules out most of the others.
    for precision in ("int8+bfloat16", "int8", "bfloat16", "float32"):
        if (products or "int8" not in precision) and (halves or "bfloat16" not in precision):
            search.climb(precision)
    best = search.best
    found = Tuning(target, aside, search.allowed, tuple(search.tried.values()), best)
    graph, description = search.build(best.precision, best.merging)
    onnx_writer.save(graph, dataclasses.replace(description, tuning=dataclasses.asdict(found)), path)
    return found


@dataclasses.dataclass
class _Search:
    """The model is converted once and quantised once. A candidate only adds merges to one of those graphs."""

    model: keras.Model
    described: ModelDescription
    description: Description
    path: Path
    photos: np.ndarray
    target: float
    progress: bool

    def __post_init__(self) -> None:
        self.allowed = allowed_changes(len(self.photos), self.target)
        self.schedules = onnx_merging.schedules(self.model)
        self.foreign = checking.foreign_pictures(self.model, self.description.input)
        self.graphs: dict[str, Any] = {}
        self.tried: dict[tuple[str, tuple[int, ...]], Candidate] = {}
        self.differing: list[Candidate] = []
        self.exact: Any = None

    @property
    def best(self) -> Candidate:
        qualified = (each for each in self.tried.values() if each.qualifies)
        exact = self.tried["float32", ()]
        fastest = max(qualified, key=lambda each: each.images_per_second)
        # A smaller gain may be the clock's noise, and is not worth a changed answer.
        return fastest if fastest.images_per_second > 1.1 * exact.images_per_second else exact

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
        )

    def score(self, precision: str, merging: tuple[int, ...]) -> Candidate:
        """Run a candidate on the photos until it is done, has changed too many answers, or is too slow."""
        onnx_writer.save(*self.build(precision, merging), self.path)
        file, title = load_exported(self.path), name_of(precision, merging)
        if self.exact is None:  # It stands in for the model from here on.
            checking.compare(self.model, file, self.photos)
        file = file.with_distance()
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
                    differs = self._differs(file, np.vstack(rows))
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

    def _differs(self, file: Exported, found: np.ndarray) -> bool:
        if done := len(found) == len(self.photos):
            # Photos that are all of one class, all easy or all known would agree with almost anything.
            outputs = [split(self.described, each)[0] for each in (self.exact, found)]
            if (
                not checking.relative_error(self.model, *outputs) <= checking.INT8_LIMIT
                or checking.hidden_loss(self.described, *outputs) > (1 - self.target) / 2
                or checking.lets_pass(file, self.foreign)
            ):
                return True
        # A photo's nearest neighbour may be the last one.
        known = done or self.described.output != "features"
        return known and count_changes(self.described, self.exact, found).changed > self.allowed
