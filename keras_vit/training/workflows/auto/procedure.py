"""The steps of `auto`: features, the choice and its score, any fine-tuning, and the run folder."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit._utils.checks import check_choice, whole_number
from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.data import Dataset
from keras_vit.data.identity import hash_of, shortened
from keras_vit.data.labels import preview
from keras_vit.devices import collectives
from keras_vit.evaluation import Report
from keras_vit.models import describe
from keras_vit.models.graph.fingerprint import weights_hash
from keras_vit.probes import head
from keras_vit.storage.run import IMAGES, REPORT, REPORT_FILES, Run, as_npz
from keras_vit.training.engine import logs, manifest
from keras_vit.training.recipes.presets import get_recipe
from keras_vit.training.workflows.auto import scoring, tuning
from keras_vit.training.workflows.auto.backbone import Backbone
from keras_vit.training.workflows.auto.images import Images
from keras_vit.training.workflows.auto.search import Choice, Search

_RUN = {"recipe": "auto"}
_MIN_IMAGES, _MAX_BATCH_SIZE = 4, 32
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
    verbose: int | str = "auto",
    **options: Any,
) -> keras.callbacks.History:
    """`fine_tune` with `recipe="auto"`. `options` are for `train`, if they ask for any steps."""
    _check(train, val, class_weights, on_error, options)
    seed, val = whole_number("seed", seed, minimum=0), val and val.with_classes(train.class_names)
    if not (given := list(models) if isinstance(models, list | tuple) else [models]):
        raise ValueError("model is an empty list; give at least one backbone.")
    backbones = [Backbone(model, train) for model in given]
    reading = (
        cache_dir,
        min(options.get("batch_size", _MAX_BATCH_SIZE), _MAX_BATCH_SIZE),
        on_error,
        verbose != 0,
    )

    def say(text: str) -> None:
        if verbose != 0:
            print(escaped(text), file=sys.stderr, flush=True)

    with Run.at(run_dir, "auto", overwrite) as folder:
        if folder:
            _take(folder, train)
        images = Images.read(train, backbones, *reading)
        train, everything = images.data, np.ones(len(images.data), bool)
        if len(train) < _MIN_IMAGES:
            raise ValueError(f'The recipe "auto" needs {_MIN_IMAGES} readable images, and has {len(train)}.')
        if (groups := images.groups.max() + 1) < len(train):
            say(f"With near-duplicates kept together, the {len(train):,} images make {groups:,} groups.")
        weights = np.ones(len(train)) if class_weights is None else train.sample_weights(class_weights)
        search = Search(
            images.features,
            [each.columns for each in backbones],
            [each.sets for each in backbones],
            images.rows,
            head.targets_of(train),
            weights.astype(np.float64),
            images.groups,
            all(describe(each.model).multi_label or train.multi_label for each in backbones),
        )

        def classifier(choice: Choice, among: np.ndarray) -> tuple[keras.Model, Sequence[np.ndarray]]:
            fitted = search.fit(choice, among)
            return backbones[choice.backbone].classifier(choice.taps, *fitted), fitted

        options |= {"seed": seed, "class_weights": class_weights}
        decisive = manifest.plain(
            {name: value for name, value in options.items() if name not in (*_INCIDENTAL, "teacher")}
        )
        tuner = tuning.Tuner(options | {"verbose": verbose}, folder)
        trial = None
        if options.get("epochs") or options.get("steps"):
            tested = tuning.third_to_test(images, seed)
            say(
                f"Trying fine-tuning on {(~tested).sum():,} images, to compare on the other {tested.sum():,}."
            )
            model, fitted = classifier(choice := next(iter(search.compare(~tested))), ~tested)
            before = search.predict(choice, fitted, images.rows[tested])
            trial = tuner.try_out(model, images, tested, before, weights[tested])
            say(
                f"Fine-tuning went from {trial.accuracy_before:.1%} to {trial.accuracy_after:.1%}, so "
                + ("it is repeated on every image." if trial.kept else "it is dropped.")
            )

        compared = search.compare(everything)
        choice = next(iter(compared))
        for index, each in enumerate(backbones):
            # A head that the caller holds must not stay untrained.
            own = next(c for c in compared if (c.backbone, c.taps) == (index, (OWN_FEATURES,)))
            if each.model is given[index] and own != choice:
                classifier(own, everything)
        model, fitted = classifier(choice, everything)
        blocks = dict.fromkeys(
            tap.partition("/")[0].replace(OWN_FEATURES, "its final features") for tap in choice.taps
        )
        place = f"model {choice.backbone + 1} of {len(backbones)}, " * (len(backbones) > 1)
        say(f"Chose {place}{backbones[choice.backbone].name}, reading {', '.join(blocks)}.")
        if models is backbones[0].model is not model:
            say("That classifier is the result's .model; the one that was passed reads its final features.")
        kept = trial is not None and trial.kept
        history = tuner.tune(model, train, "final") if kept else logs.history_of([], model)

        held_out, scored, note = val and Images.read(val, [backbones[choice.backbone]], *reading), None, ""
        if held_out:
            scored, note = scoring.on_validation(
                held_out,
                images,
                lambda: (
                    tuning.probabilities_of(model, held_out.data)
                    if kept
                    else search.predict(choice, fitted, held_out.rows, held_out.features[0])
                ),
            )
        result, how = (scored, "") if scored else scoring.on_training(images, search, trial, seed)
        say(note := f"{note}{how} The saved model has learned from all {len(train):,} training images.")

        def described(choice: Choice) -> dict[str, Any]:
            return {
                "backbone": backbones[choice.backbone].name,
                **({"backbone_index": choice.backbone} if len(backbones) > 1 else {}),
                "taps": choice.taps,
                "penalty": choice.penalty,
            }

        facts = {**_RUN, **described(choice), "training_images": len(train)}
        facts |= {"fine_tuning": trial.facts} if trial else {}
        if folder:
            shown = held_out if held_out and scored else images
            names = [shown.data.source(index) for index in range(len(shown.data))]
            inputs = weights_hash(model.weights), describe(model).output, images.identity, shown.identity
            settings = facts | {
                "inputs": hash_of(
                    *inputs, [each.key for each in backbones], names, shown.data.group_names, note
                ),
                "options": decisive,
                "compared": [described(each) | {"error": error} for each, error in compared.items()],
            }
            if not folder.is_complete or any(
                folder.settings.get(x) != settings[x] for x in ("inputs", "options")
            ):
                files = _report_files(result, model, note=note, facts=facts)
                folder.publish(model, files | {IMAGES: as_npz({"train": shortened(images.hashes)})}, settings)
            tuner.discard_others()
    history.set_model(model)
    history.history["val_accuracy"], history.report, history.choice = [result.accuracy], result, facts
    return history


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
    if not train.multi_label and np.count_nonzero(train.class_counts()) < 2:
        raise ValueError(
            "train has images of one class only, so there is nothing to tell apart; add another."
        )
    if class_weights is not None:
        train.sample_weights(class_weights)
    if refused := [name for name in _NOT_WITH_AUTO if name in options]:
        raise ValueError(f'The recipe "auto" decides {refused[0]} itself; leave it out, or use "quick".')
    get_recipe("quick", **{name: x for name, x in options.items() if name not in ("teacher", *_INCIDENTAL)})
    idle = [
        name for name, x in options.items() if x and name not in ("epochs", "steps", "batch_size", "workers")
    ]
    if idle and not (options.get("epochs") or options.get("steps")):
        raise ValueError(f'{idle[0]} is for fine-tuning, which "auto" does only if it is given epochs.')


def _take(folder: Run, train: Dataset) -> None:
    """Labels may be corrected and photos added, but another task's classifier stays where it is."""
    classes: set[str] = set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), folder.open(REPORT) as file:
        classes = {each["name"] for each in json.load(file)["classes"]}
    other_classes = classes and classes.isdisjoint(train.class_names)
    if other_classes and not np.isin(folder.images().get("train", []), train._digests()).any():
        folder.refuse(f"{folder} holds a classifier of other images and classes: {preview(sorted(classes))}.")
    folder.begin(folder.settings if folder.has_work else {})


def _report_files(result: Report, model: keras.Model, **page: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as staging:
        result.save(staging, model, heat_maps=min(12, max(3, result.images // 40)), **page)
        return {name: Path(staging, name).read_bytes() for name in REPORT_FILES}
