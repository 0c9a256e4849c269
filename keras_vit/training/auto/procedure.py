"""The steps of `auto`: features, groups, the choice and its score, any fine-tuning, and the run folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit.checks import check_choice, whole_number
from keras_vit.config import OWN_FEATURES
from keras_vit.data import Dataset, ImageError, duplicates, leaks
from keras_vit.data.labels import preview
from keras_vit.evaluation import Report
from keras_vit.evaluation.features import cached_rows, content_hashes
from keras_vit.files import cache_folder
from keras_vit.inference import predict, probabilities
from keras_vit.models import describe
from keras_vit.tables import escaped
from keras_vit.training import head_init
from keras_vit.training.auto.backbone import Backbone
from keras_vit.training.auto.search import Choice, Search
from keras_vit.training.distributed import collectives
from keras_vit.training.recipes.presets import get_recipe
from keras_vit.training.runs import logs, manifest
from keras_vit.training.runs.folder import MODEL, SETTINGS, RunFolder, check_format

_RUN = {"recipe": "auto"}
_FINE_TUNING = "fine_tuning"
# Each fold's classifier lacks that fold, which costs accuracy where images are few.
_FEW_IMAGES, _FOLDS_OF_FEW, _FOLDS = 1000, 10, 5
_MIN_IMAGES = 4
_NOT_WITH_AUTO = ("probe", "probe_images", "objective", "patience", "keep_best", "metric")


def run(
    models: keras.Model | Sequence[keras.Model],
    train: Any,
    val: Any,
    fit: Callable[..., keras.callbacks.History],
    *,
    run_dir: str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    seed: int = 0,
    class_weights: Any = None,
    on_error: str = "raise",
    verbose: int | str = "auto",
    **options: Any,
) -> keras.callbacks.History:
    """`fine_tune` with `recipe="auto"`. `fit` is `train`, which gets `options` if they ask for any steps."""
    _check(train, val, on_error, options)
    seed = whole_number("seed", seed, minimum=0)
    if val is not None:
        val = val.with_classes(train.class_names)
    if not (given := list(models) if isinstance(models, list | tuple) else [models]):
        raise ValueError("model is an empty list; give at least one backbone.")
    backbones = [Backbone(model, train) for model in given]
    multi_label = all(describe(each.model).multi_label for each in backbones) or train.multi_label
    if class_weights is not None:
        train.sample_weights(class_weights)  # Fails now, and not after the forward pass.
    cache = cache_folder() / "features" if cache_dir is None else Path(cache_dir).expanduser()

    def say(text: str) -> None:
        if verbose != 0:
            print(escaped(text), file=sys.stderr, flush=True)

    with contextlib.ExitStack() as cleanup:
        folder = None if run_dir is None else _take(RunFolder(run_dir), cleanup)
        reading = cache, min(options.get("batch_size", 16), 16), on_error, verbose != 0
        train, hashes, features, rows, small = _read(train, backbones, *reading)
        if len(train) < _MIN_IMAGES:
            raise ValueError(f'The recipe "auto" needs {_MIN_IMAGES} readable images, and has {len(train)}.')
        copies = duplicates.duplicate_groups(small)
        grouped, groups = _grouped(train, copies, say)
        weights = np.ones(len(train)) if class_weights is None else train.sample_weights(class_weights)
        search = Search(
            features,
            [each.columns for each in backbones],
            [each.sets for each in backbones],
            rows,
            head_init.targets_of(train),
            weights.astype(np.float64),
            groups,
            multi_label,
        )

        def classifier(among: np.ndarray) -> tuple[keras.Model, Choice, Sequence[np.ndarray]]:
            choice = next(iter(search.compare(among)))
            fitted = search.fit(choice, among)
            return backbones[choice.backbone].classifier(choice.taps, *fitted), choice, fitted

        everything, facts = np.ones(len(train), bool), {}
        if val is None:
            folds = grouped.folds(_FOLDS_OF_FEW if len(train) <= _FEW_IMAGES else _FOLDS, seed)
            answers, scored = search.held_out(folds), np.arange(len(train))
            note = (
                f"Each image was scored by a classifier chosen, fitted and calibrated without it and "
                f"its group (nested {folds.max() + 1}-fold cross-validation)."
            )
        else:
            note = "The validation images had no part in choosing, fitting or calibrating the classifier."

        tune, better = None, False
        if options.get("epochs") or options.get("steps"):
            how = {"seed": seed, "class_weights": class_weights, "verbose": verbose, **options}
            identity = [each.key for each in backbones], hashes, train.fingerprint(), groups.tolist()
            tune = _tuner(fit, how, folder, identity)
            thirds = grouped.folds(3, seed)
            trial, tested = thirds != 0, np.flatnonzero(thirds == 0)
            say(f"Trying fine-tuning on {trial.sum():,} images, to compare on the other {len(tested):,}.")
            model, choice, fitted = classifier(trial)
            before = search.predict(choice, fitted, rows[tested])
            with _restoring_weights(model):  # It may be the backbone itself.
                tune(model, train.subset(trial), "trial")
                after = _probabilities(model, train.subset(tested))
            right = [_right(each, train.subset(tested)) for each in (before, after)]
            better, by_others = _verdicts((right[1] - right[0]) * weights[tested], groups[tested])
            facts["fine_tuning"] = {
                "kept": better,
                "images": len(tested),
                "accuracy_before": right[0].mean(),
                "accuracy_after": right[1].mean(),
            }
            say(
                f"Fine-tuning went from {right[0].mean():.1%} to {right[1].mean():.1%} on those, so "
                + ("it is repeated on every image." if better else "it is dropped.")
            )
            if val is None:
                answers[tested] = np.where(by_others[:, None], after, before)
                if better:
                    scored = tested
                    note = "These images were held out of a trial of fine-tuning on the other two thirds."
                note += " Whether an image's answer came from the fine-tuned model was decided without it."

        model, choice, fitted = classifier(everything)
        backbone = backbones[choice.backbone]
        say(f"Chose {backbone.name}, reading {_in_words(choice.taps)}.")
        for other, each in zip(given, backbones, strict=True):
            if other is each.model is not model:  # It must not be left with an untrained head.
                own = next(c for c in search.compare(everything) if backbones[c.backbone] is each and _own(c))
                each.classifier(own.taps, *search.fit(own, everything))
        if all(model is not other for other in given):
            say("The classifier is the result's .model; the model that was passed cannot change its layers.")
        history = tune(model, train, "final") if tune and better else logs.history_of([], model)
        note += f" The saved model has learned from all {len(train):,} training images."

        if val is None:
            result = Report.from_probabilities(
                answers[scored], train.subset(scored), duplicates=copies[scored]
            )
        else:
            val, _, (held,), positions, of_val = _read(val, [backbone], *reading)
            leaks.warn_of_leaks(train, val)
            answers = (
                _probabilities(model, val) if better else search.predict(choice, fitted, positions, held)
            )
            result = Report.from_probabilities(answers, val, duplicates=duplicates.duplicate_groups(of_val))

        def described(choice: Choice) -> dict[str, Any]:
            return {
                "backbone": backbones[choice.backbone].name,
                "taps": choice.taps,
                "penalty": choice.penalty,
            }

        facts = {**_RUN, **described(choice), "training_images": len(train), **facts}
        if folder:
            compared = [described(c) | {"error": error} for c, error in search.compare(everything).items()]
            settings = manifest.plain({**facts, "seed": seed, "options": options, "compared": compared})
            _write(folder, model, result, settings, note=note, facts=facts)
    history.set_model(model)
    history.history["val_accuracy"], history.report, history.choice = [result.accuracy], result, facts
    return history


def _check(train: Any, val: Any, on_error: str, options: dict[str, Any]) -> None:
    check_choice("on_error", on_error, ("raise", "skip"))
    if collectives.rank_and_count()[1] > 1:
        raise ValueError('The recipe "auto" runs in one process; start it on one host.')
    for name, part in {"train": train, **({} if val is None else {"val": val})}.items():
        if not (isinstance(part, Dataset) and part.labelled and len(part)):
            raise ValueError(
                f'The recipe "auto" needs {name} to be one labelled data set from keras_vit.data, such as '
                f"from_folder's, not {part!r:.80}."
            )
    if val is not None and val.multi_label and not train.multi_label:
        raise ValueError("val is multi-label and train is not; read both with multi_label=True.")
    if refused := [name for name in _NOT_WITH_AUTO if name in options]:
        raise ValueError(f'The recipe "auto" decides {refused[0]} itself; leave it out, or use "quick".')
    get_recipe("quick", **{name: value for name, value in options.items() if name not in _OF_TRAIN})
    idle = [
        name for name, value in options.items() if name not in ("epochs", "steps", "batch_size") and value
    ]
    if idle and not (options.get("epochs") or options.get("steps")):
        raise ValueError(f'{idle[0]} is for fine-tuning, which "auto" does only if it is given epochs.')


# The arguments of `train` that are no recipe's fields.
_OF_TRAIN = (
    "teacher",
    "validate_every",
    "checkpoint_every",
    "tensorboard",
    "callbacks",
    "workers",
    "processes",
)


def _take(folder: RunFolder, cleanup: contextlib.ExitStack) -> RunFolder:
    """Only what `auto` wrote may be replaced."""
    cleanup.callback(folder.unlock)
    folder.lock()
    if (stored := folder.read_settings()) and stored["run"] == _RUN:
        check_format(stored["format"], folder)
        return folder
    for name in filter(folder.exists, (MODEL, "checkpoints") if stored else (MODEL, SETTINGS, _FINE_TUNING)):
        raise ValueError(
            f'{folder.address(name)} is not from the recipe "auto", and would be overwritten. '
            "Move it or choose another run_dir."
        )
    folder.write_settings({"run": _RUN})
    return folder


def _read(
    data: Dataset, backbones: Sequence[Backbone], cache: Path, batch_size: int, on_error: str, talk: bool
) -> tuple[Dataset, list[bytes], list[np.ndarray], np.ndarray, np.ndarray]:
    """The readable images, their hashes, each backbone's features, their rows in those, and thumbnails."""
    hashes = content_hashes(data)
    features, found = zip(
        *(each.features(data, hashes, cache, batch_size, on_error, talk) for each in backbones), strict=True
    )
    if not len(rows := np.flatnonzero(np.all(found, axis=0))):
        raise ImageError(f"None of the {len(data):,} images is readable; the first is {data.source(0)}.")
    data, hashes = data.subset(rows), [hashes[row] for row in rows]
    shape = duplicates.THUMBNAIL_SHAPE
    small, _ = cached_rows(
        cache / f"thumbnails_{'x'.join(map(str, shape))}",
        hashes,
        np.dtype(("u1", shape)),
        lambda positions: duplicates.thumbnails(data.subset(positions)),
    )
    return data, hashes, list(features), rows, small


def _grouped(data: Dataset, copies: np.ndarray, say: Callable[[str], None]) -> tuple[Dataset, np.ndarray]:
    """`data` with near-duplicates in one group, and each image's group, from 0."""
    grouped, sizes = data.with_groups(copies, keep=True), np.bincount(copies)
    groups = np.unique(np.asarray(grouped.groups), return_inverse=True)[1]
    if (sizes > 1).any():
        say(f"Found {sizes[sizes > 1].sum():,} near-duplicates; each set of them stays together.")
    if not groups.any():
        raise ValueError(
            f"All {len(data):,} images are one group, or near-duplicates of each other, so none can be held "
            "out. Add other images, or check the groups."
        )
    spread = np.bincount(head_init.targets_of(data).labels.merged(groups).values)
    if lone := [data.class_names[index] for index in np.flatnonzero(spread == 1)]:
        warnings.warn(
            f"The classes {preview(lone)} have one image, or one group of images, each. They are learned, "
            "but cross-validation cannot get them right; add other images of them.",
            stacklevel=4,
        )
    return grouped, groups


def _tuner(
    fit: Callable[..., keras.callbacks.History], how: dict[str, Any], folder: RunFolder | None, identity: Any
) -> Callable[[keras.Model, Dataset, str], keras.callbacks.History]:
    """Fine-tuning that a second run continues, or skips, if it has the same images and settings."""
    decisive = {name: value for name, value in how.items() if name not in ("verbose", *_OF_TRAIN[1:])}
    key = hashlib.sha256(repr((identity, manifest.plain(decisive))).encode()).hexdigest()[:16]
    for earlier in folder.names_in(_FINE_TUNING) if folder else ():
        if folder and earlier != key:
            folder.remove(f"{_FINE_TUNING}/{earlier}")

    def tune(model: keras.Model, data: Dataset, name: str) -> keras.callbacks.History:
        return fit(
            model,
            data,
            None,
            "quick",
            run_dir=folder and folder.address(f"{_FINE_TUNING}/{key}/{name}"),
            **how,
        )

    return tune


@contextlib.contextmanager
def _restoring_weights(model: keras.Model) -> Iterator[None]:
    weights = [np.array(each) for each in model.get_weights()]
    try:
        yield
    finally:
        model.set_weights(weights)


def _probabilities(model: keras.Model, data: Dataset) -> np.ndarray:
    described, outputs = describe(model), predict(model, data)
    return probabilities(outputs, data.multi_label) if described.output == "logits" else outputs


def _right(answers: np.ndarray, data: Dataset) -> np.ndarray:
    return np.isin(np.arange(len(data)), Report.from_probabilities(answers, data).suspects, invert=True) * 1.0


def _verdicts(gains: np.ndarray, groups: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether the images' gains add up to one; and for each image, whether those of the other half do."""
    half = np.unique(groups, return_inverse=True)[1] % 2
    return bool(gains.sum() > 1e-9), (np.bincount(half, gains, 2) > 1e-9)[1 - half]


def _own(choice: Choice) -> bool:
    return choice.taps == (OWN_FEATURES,)


def _in_words(taps: Sequence[str]) -> str:
    blocks = dict.fromkeys(tap.partition("/")[0] for tap in taps)
    return ", ".join("its final features" if block == OWN_FEATURES else block for block in blocks)


def _write(folder: RunFolder, model: keras.Model, result: Report, settings: Any, **page: Any) -> None:
    """The report is made first and written last, so that an earlier model never stands beside it."""
    with tempfile.TemporaryDirectory() as staging:
        result.save(staging, model, heat_maps=min(12, max(3, result.images // 40)), **page)
        folder.write_model(model)
        folder.write_settings({"run": _RUN, "settings": settings})
        for path in Path(staging).iterdir():
            folder.write(path.name, path.read_bytes())
