"""The steps of `auto`: features, the choice and its score, any fine-tuning, and the run folder."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.checks import check_choice, whole_number
from keras_vit._utils.options import option
from keras_vit._utils.text import escaped, percent
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.data import Dataset
from keras_vit.data.identity import hash_of
from keras_vit.data.labels import preview
from keras_vit.data.leaks import Seen
from keras_vit.data.learned import Learning, stored_in
from keras_vit.devices import collectives
from keras_vit.evaluation import RegressionReport
from keras_vit.layers.novelty import Familiar
from keras_vit.models import describe
from keras_vit.models.graph.fingerprint import weights_hash
from keras_vit.models.graph.lookup import has_layer
from keras_vit.models.novelty import points_model, set_familiar
from keras_vit.probes import head, novelty
from keras_vit.storage.run import REPORT, Run
from keras_vit.training.engine import manifest
from keras_vit.training.engine.inputs import check_regression
from keras_vit.training.engine.result import AnyReport, Result, report_files
from keras_vit.training.recipes.presets import get_recipe
from keras_vit.training.workflows.auto import scoring, tuning
from keras_vit.training.workflows.auto.backbone import Backbone, backbones_of
from keras_vit.training.workflows.auto.images import Images
from keras_vit.training.workflows.auto.search import Choice, Search, ValueSearch, evening_weights

MIN_IMAGES, _MAX_BATCH_SIZE = 4, 32
_NOT_WITH_AUTO = ("probe", "probe_images", "objective", "patience", "keep_best", "metric")
# The arguments of `train` that change no weight.
_INCIDENTAL = ("validate_every", "checkpoint_every", "tensorboard", "callbacks", "workers", "processes")


def run(
    models: keras.Model | Sequence[keras.Model],
    train: Any,
    val: Any,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    seed: int = 0,
    class_weights: Any = None,
    on_error: str = "raise",
    score_seen: bool = False,
    unknown: bool = True,
    verbose: int | str = "auto",
    **options: Any,
) -> Result:
    """`fine_tune` with `recipe="auto"`. `options` are for `train`, if they ask for any steps."""
    _check(train, val, class_weights, on_error, options)
    if not (given := list(models) if isinstance(models, list | tuple) else [models]):
        raise ValueError("model is an empty list; give at least one backbone.")
    options |= {"seed": whole_number("seed", seed, minimum=0), "class_weights": class_weights}
    backbones = backbones_of(given, train, verbose != 0, exact=options.get("precision") == "float32")
    size = min(options.get("batch_size", _MAX_BATCH_SIZE), _MAX_BATCH_SIZE)
    read = functools.partial(
        Images.read, cache=cache_dir, batch_size=size, on_error=on_error, talk=verbose != 0
    )
    with Run.at(run_dir, "auto", overwrite) as folder:
        if folder:
            _take(folder, train)
        tuner = tuning.Tuner(options | {"verbose": verbose, "unknown": unknown}, folder)
        steps = _Steps(backbones, read(train, backbones), tuner, score_seen)
        steps.choose(given)
        if models is backbones[0].model is not steps.model:
            steps.say(
                "That classifier is the result's .model; the one that was passed reads its final features."
            )
        steps.score(val and read(val.with_classes(train.class_names), list(steps.used.values())))
        if folder:
            steps.publish(folder)
            tuner.discard_others()
    return steps.result


class _Steps:
    def __init__(
        self, backbones: list[Backbone], images: Images, tuner: tuning.Tuner, score_seen: bool
    ) -> None:
        self.backbones, self.images, self.tuner, self.score_seen = backbones, images, tuner, score_seen
        self.options, train = tuner.options, images.data
        if len(train) < MIN_IMAGES:
            raise ValueError(f'The recipe "auto" needs {MIN_IMAGES} readable images, and has {len(train)}.')
        if (groups := images.groups.max() + 1) < len(train):
            self.say(f"With near-duplicates kept together, the {len(train):,} images make {groups:,} groups.")
        self.inherited = self._learning(backbones).inherited
        if (weights := self.options["class_weights"]) is not None:
            weights = train.sample_weights(weights).astype(np.float64)
        else:
            weights = (
                np.ones(len(train))
                if train.multi_label or train.regression
                else evening_weights(train.labels)
            )
        pairs = itertools.combinations(enumerate(each.pixels for each in backbones), 2)
        search = Search if train.values is None else functools.partial(ValueSearch, train.values)
        self.search: Search = search(
            images.features,
            [each.columns for each in backbones],
            [each.sets for each in backbones],
            images.rows,
            head.targets_of(train),
            weights,
            images.groups,
            all(describe(each.model).multi_label or train.multi_label for each in backbones),
            [each.macs for each in backbones],
            [(a, b) for (a, pixels), (b, others) in pairs if pixels and pixels == others],
        )

    def _learning(self, backbones: Iterable[Backbone]) -> Learning:
        """Of the bodies, since what a head has learned is lost when it is fitted again."""
        first, *others = (each.body for each in backbones)
        return Learning(first, self.images.data, self.options.get("teacher"), *others)

    def say(self, text: str) -> None:
        if self.options["verbose"] != 0:
            print(escaped(text), file=sys.stderr, flush=True)

    def choose(self, given: list[keras.Model]) -> None:
        """Make the classifier, with fine-tuning if that was asked for and wins its trial."""
        self.trial = (
            self._try_fine_tuning() if self.options.get("epochs") or self.options.get("steps") else None
        )
        everything = np.ones(len(self.images.data), bool)
        self.compared = self.search.compare(everything)
        self.choice = choice = next(iter(self.compared))
        for index, each in enumerate(self.backbones):
            # A head that the caller holds must not stay untrained.
            own = next((c for c in self.compared if c.reads == [(index, (OWN_FEATURES,))]), choice)
            if each.model is given[index] and own != choice:
                model, fitted = self._classifier(own, everything)
                self._learn_what_is_familiar(model, own, fitted)
                self._learning([each]).record(model)
        self.used = {index: self.backbones[index] for index, _ in reversed(choice.reads)}
        self.learning = self._learning(self.used.values())
        self.model, self.fitted = self._classifier(choice, everything)
        self.familiar, self.distances = self._learn_what_is_familiar(self.model, choice, self.fitted)
        self.say(f"Chose {'; joined with '.join(self._in_words(*read) for read in reversed(choice.reads))}.")
        if self.trial and self.trial.kept:
            self.result = self.tuner.tune(self.model, self.images.data, "final")
        else:
            answers = self.search.predict(choice, self.fitted, self.images.rows)
            self.result = Result(self.model, [_metrics(self.images.report(answers))], 0)
        self.changed = self.learning.record(self.model)

    def score(self, val: Images | None) -> None:
        val = val and dataclasses.replace(val, distances=self._distances(val))
        images = dataclasses.replace(self.images, distances=self._distances(self.images))
        result, report, note, inherited = self.result, None, "", self.inherited
        if val:
            seen = Seen() if self.score_seen else inherited | Seen.of(images.data)
            report, note = scoring.on_validation(val, seen, lambda: self._answers(val))
        self.shown = val if val and report else self.images
        if not report:
            known = Seen() if self.score_seen else inherited
            report, how = scoring.on_training(images, self.search, self.trial, self.options["seed"], known)
            note += how
        self.note = f"{note} The saved model has learned from all {len(images.data):,} training images."
        self.say(self.note)
        result.report = report
        # The score is of the final model alone, and so the last entry of each metric describes that.
        result.history |= {f"val_{name}": [value] for name, value in _metrics(report).items()}
        result.kept_epoch = -1 if result.kept_epoch else 0
        result.choice = {
            "recipe": "auto",
            **self._described(self.choice),
            "training_images": len(images.data),
        }
        result.choice |= {"fine_tuning": self.trial.facts} if self.trial else {}

    def publish(self, folder: Run) -> None:
        """Nothing changes in a folder that holds this very result."""
        model, shown, facts = self.model, self.shown.data, self.result.choice
        inputs = (
            weights_hash(model.weights),
            describe(model).output,
            self.images.identity,
            self.shown.identity,
        )
        names = [each.key for each in self.backbones], [*map(shown.source, range(len(shown)))]
        ignored = (*_INCIDENTAL, "teacher", "verbose")
        settings = facts | {
            "inputs": hash_of(*inputs, *names, shown.group_names, self.note, self.score_seen),
            "options": manifest.plain({name: x for name, x in self.options.items() if name not in ignored}),
            "compared": [self._described(each) | {"error": error} for each, error in self.compared.items()],
        }
        if not folder.is_complete or any(
            folder.settings.get(x) != settings[x] for x in ("inputs", "options")
        ):
            files = report_files(self.result.report, model, self.note, folder, **facts)
            folder.publish(model, files | self.learning.file(self.changed, folder), settings)
            val = None if self.shown is self.images else shown
            manifest.store_split(folder, {"train": self.images.data, "val": val})

    def _try_fine_tuning(self) -> tuning.Trial:
        images, search = self.images, self.search
        tested = tuning.third_to_test(images, self.options["seed"])
        self.say(
            f"Trying fine-tuning on {(~tested).sum():,} images, to compare on the other {tested.sum():,}."
        )
        model, fitted = self._classifier(choice := next(iter(search.compare(~tested))), ~tested)
        before = search.predict(choice, fitted, images.rows[tested])
        trial = self.tuner.try_out(model, images, tested, before, search.weights[tested])
        shown = "R² {:.3f}".format if images.data.regression else percent
        self.say(
            f"Fine-tuning went from {shown(trial.before)} to {shown(trial.after)}, so "
            + ("it is repeated on every image." if trial.kept else "it is dropped.")
        )
        return trial

    def _classifier(self, choice: Choice, among: np.ndarray) -> tuple[keras.Model, Sequence[np.ndarray]]:
        fitted = self.search.fit(choice, among)
        joined = (self.backbones[choice.joined[0]].model, choice.joined[1]) if choice.joined else None
        return self.backbones[choice.backbone].classifier(choice.taps, fitted, joined), fitted

    def _learn_what_is_familiar(
        self, model: keras.Model, choice: Choice, fitted: Sequence[np.ndarray]
    ) -> tuple[Familiar | None, np.ndarray | None]:
        """With each training image's distance from the other groups' centres."""
        familiar = distances = None
        if self.options["unknown"] and not self.images.data.regression:
            points = self._points(choice, fitted, self.images)
            familiar, distances = novelty.fit(points, self.search.targets, self.images.groups)
        set_familiar(model, familiar)
        if (
            choice.taps == (OWN_FEATURES,) and not choice.joined
        ):  # `model` may be a copy of the one that was fitted in place.
            set_familiar(self.backbones[choice.backbone].model, familiar)
        return familiar, distances if familiar else None

    def _points(self, choice: Choice, fitted: Sequence[np.ndarray], images: Images) -> np.ndarray:
        model = self.backbones[choice.backbone].model
        if has_layer(model, layers.Standardization):  # Its distances are not among what its head reads.
            return head.outputs_on(points_model(model), model, images.data, _MAX_BATCH_SIZE)[1]
        features = None if images is self.images else dict(zip(self.used, images.features, strict=True))
        return self.search.points(choice, fitted, images.rows, features)

    def _distances(self, images: Images) -> np.ndarray | None:
        """`None` after fine-tuning, which moves the features."""
        if not self.familiar or (self.trial and self.trial.kept):
            return None
        if images is self.images:
            return self.distances
        points = self._points(self.choice, self.fitted, images)
        return novelty.distances(points, self.familiar) / self.familiar.limit

    def _answers(self, val: Images) -> np.ndarray:
        if self.trial and self.trial.kept:
            return tuning.probabilities_of(self.model, val.data)
        return self.search.predict(
            self.choice, self.fitted, val.rows, dict(zip(self.used, val.features, strict=True))
        )

    def _in_words(self, index: int, taps: Sequence[str]) -> str:
        blocks = (tap.partition("/")[0].replace(OWN_FEATURES, "its final features") for tap in taps)
        place = f"model {index + 1} of {len(self.backbones)}, " * (len(self.backbones) > 1)
        return f"{place}{self.backbones[index].name}, reading {', '.join(dict.fromkeys(blocks))}"

    def _described(self, choice: Choice) -> dict[str, Any]:
        def read(index: int, taps: Sequence[str]) -> dict[str, Any]:
            place = {"backbone_index": index} if len(self.backbones) > 1 else {}
            return {"backbone": self.backbones[index].name, **place, "taps": taps}

        joined = {"joined": read(*choice.joined)} if choice.joined else {}
        return read(choice.backbone, choice.taps) | joined | {"penalty": choice.penalty}


def _metrics(report: AnyReport) -> dict[str, float]:
    if isinstance(report, RegressionReport):
        return {"mae": report.mae, "r2": report.r2}
    loss = -np.log(report.answers.label_probability.clip(1e-7)).mean()
    return {"accuracy": report.accuracy, "loss": float(loss)}


def _check(train: Any, val: Any, class_weights: Any, on_error: str, options: dict[str, Any]) -> None:
    check_choice("on_error", on_error, ("raise", "skip"))
    if collectives.rank_and_count()[1] > 1:
        raise ValueError('The recipe "auto" runs in one process; start it on one host.')
    for name, part in {"train": train, **({} if val is None else {"val": val})}.items():
        if not (isinstance(part, Dataset) and part.labelled and len(part)):
            raise ValueError(
                f'The recipe "auto" needs {name} to be one labelled data set from keras_vit.data, such as '
                f"from_folder's, not {part!r:.80}."
            )
    if val is not None and val.multi_label != train.multi_label:
        raise ValueError(
            f"Only one of train and val is multi-label; read both with {option('multi_label', True)}."
        )
    if not (train.multi_label or train.regression) and np.count_nonzero(train.class_counts()) < 2:
        raise ValueError(
            "train has images of one class only, so there is nothing to tell apart; add another."
        )
    if class_weights is not None:
        train.sample_weights(class_weights)
    if refused := [name for name in _NOT_WITH_AUTO if name in options]:
        raise ValueError(f'The recipe "auto" decides {refused[0]} itself; leave it out, or use "quick".')
    settings = {name: x for name, x in options.items() if name not in ("teacher", *_INCIDENTAL)}
    recipe = get_recipe("quick", **settings)
    if train.regression or (val and val.regression):
        check_regression(train, val, recipe, options.get("teacher"))
    used = "epochs", "steps", "batch_size", "workers", *["precision"] * (recipe.precision == "float32")
    idle = [name for name, x in options.items() if x and name not in used]
    if idle and not (options.get("epochs") or options.get("steps")):
        raise ValueError(f'{idle[0]} is for fine-tuning, which "auto" does only if it is given epochs.')


def _take(folder: Run, train: Dataset) -> None:
    """Labels may be corrected and photos added, but another task's classifier stays where it is."""
    classes: set[str] = set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), folder.open(REPORT) as file:
        stored = json.load(file)
        classes = {each["name"] for each in stored["columns" if "columns" in stored else "classes"]}
    if classes and classes.isdisjoint(train.class_names) and not stored_in(folder).covers(train).any():
        folder.refuse(f"{folder} holds a classifier of other images and classes: {preview(sorted(classes))}.")
    folder.begin(folder.settings if folder.has_work else {})
