"""Noisy Student (Xie et al., 2020): a student learns a teacher's labels under noise, and then replaces it."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

import keras

from keras_vit import data
from keras_vit._utils.checks import whole_number
from keras_vit.data import class_checks, learned
from keras_vit.data.leaks import Seen
from keras_vit.devices import collectives
from keras_vit.evaluation import Report
from keras_vit.models import describe, metadata_of
from keras_vit.models.graph.fingerprint import weights_hash
from keras_vit.models.graph.lookup import has_own_head
from keras_vit.models.surgery import with_config
from keras_vit.storage.migrations import kept_split
from keras_vit.storage.run import LEARNED, ROUNDS, Run
from keras_vit.training.engine import train as engine
from keras_vit.training.engine.continuing import continued
from keras_vit.training.engine.result import report_files, report_on
from keras_vit.training.engine.trainee import seeded
from keras_vit.training.objectives import pseudo_labels
from keras_vit.training.recipes.recipe import Recipe
from keras_vit.training.workflows.fine_tune import quick_recipe
from keras_vit.training.workflows.sweeps import recipe_and_options
from keras_vit.training.workflows.transfer import announce

NOISE = ("randaugment", "dropout_rate", "drop_path_rate")
_LEAST_RATE = 0.1
# The paper's magnitude, 27, is for runs of hundreds of epochs.
_RANDAUGMENT = data.RandAugment(2, 9, "deit")


@dataclasses.dataclass(frozen=True)
class Rounds:
    """What `noisy_student` returns, and describes. Of equally good rounds the latest is the best."""

    model: keras.Model
    accuracies: list[float | None]
    pseudo_labelled: list[int]
    best_round: int
    report: Report | None

    def to_dict(self) -> dict[str, Any]:
        """All but the model and its report, as JSON values."""
        return {name: getattr(self, name) for name in ("accuracies", "pseudo_labelled", "best_round")}


def noisy_student(
    model: keras.Model | Callable[[int], keras.Model],
    train: data.Dataset,
    unlabelled: Any,
    val: data.Dataset | None = None,
    recipe: str | Recipe | None = None,
    *,
    teacher: keras.Model | None = None,
    rounds: int = 3,
    threshold: float = 0.3,
    soft: bool = True,
    balance: bool = True,
    per_class: int | None = None,
    labelled_share: float = 0.25,
    run_dir: str | os.PathLike[str] | None = None,
    seed: int = 0,
    **options: Any,
) -> Rounds:
    """Improve a classifier with unlabelled images. With a `run_dir`, the same call continues a stopped run.

    In each round the teacher labels the unlabelled images. A new student learns those and the labelled ones
    under noise (augmentation, dropout and stochastic depth), and then becomes the teacher.

    Args:
        model: The model that every round trains a copy of; it is left unchanged. Or a function from the
            round's number to a new model, for students that grow. Round 0 is the first teacher.
        train: A labelled data set from `kv.data`.
        unlabelled: A folder, an array, a list of images or a data set, whose labels are ignored.
        val: A labelled data set on which each round is scored.
        recipe: The recipe of every round; by default `"quick"`. A student's epoch also covers its
            pseudo-labelled images.
        teacher: A trained classifier for the same classes. By default one is trained on `train`.
        rounds: The number of students. A finished `run_dir` can be continued with more.
        threshold: Leave out the images whose highest probability is below this.
        soft: Use the teacher's probabilities as targets. `False` uses its decisions.
        balance: Give each class equally many pseudo-labelled images; see `with_pseudo_labels`.
        per_class: That number of images; by default the classes' mean. Without `balance` it is only a limit.
        labelled_share: Repeat `train` until it is at least this share of a student's images.
        run_dir: A folder for the best round's `model.keras` and report, `rounds.json`, and each round's run.
        seed: The seed of round 0. Each later round takes the next number.
        **options: Keyword arguments of `train`, and recipe settings. `randaugment`, `dropout_rate` and
            `drop_path_rate` apply to the students alone. By default those get the recipe's RandAugment, or
            else DeiT's, and rates of at least 0.1.

    Returns:
        A record of the `best_round` on `val`, or else the last, with its `model` and `report`. It also has
        lists of each round's validation accuracy (`accuracies`) and number of pseudo-labelled images
        (`pseudo_labelled`), which begin with the first teacher.

    Example:

    ```python
    train, val = kv.data.from_folder("parts/", validation=0.2)
    model = kv.ViTB16(weights="i21k", classes=train.class_names)
    rounds = kv.training.noisy_student(model, train, "photos/", val, run_dir="students")
    print(rounds.accuracies)
    ```
    """
    if not (isinstance(train, data.Dataset) and train.labelled and isinstance(val, data.Dataset | None)):
        raise ValueError("train and val must be labelled data sets; read them with keras_vit.data.")
    if train.regression:
        raise ValueError("Noisy Student picks images by their classes' probabilities; a regression has none.")
    train, val = kept_split(continued(run_dir, options.get("overwrite")), train, val)
    if not callable(model):
        raise ValueError(f"model must be a keras_vit model or a function that builds one, not {model!r}.")
    if teacher is not None:
        class_checks.check_classes(teacher, train, "teacher")
    rounds, seed = whole_number("rounds", rounds), whole_number("seed", seed, minimum=0)
    selection = pseudo_labels.Selection(threshold, soft, balance, per_class, labelled_share)
    pool = data.unlabelled(unlabelled, train.class_names)
    noise = {name: options.pop(name) for name in NOISE if name in options}
    reports: list[Report | None] = []
    counts: list[int] = []

    # Each round's folder checks its own settings, so those of a round that has not begun may still change.
    with Run.at(run_dir, "noisy_student", options.get("overwrite", False)) as run:
        if run:
            run.begin(run.settings)
            if val:
                run.expect_report()
        reading: dict[str, Any] = {
            "on_error": options.get("on_error", "raise"),
            "verbose": options.get("verbose") != 0 and collectives.is_chief(),
            "cache_dir": run and run.place("labels"),
        }
        # Every round is scored on the same images, so on none that any round may learn from.
        seen = Seen.of(train) | Seen.of(pool)
        seen |= learned.seen_by(teacher, model if isinstance(model, keras.Model) else None, together=True)
        new = learned.new_images(Seen() if options.get("score_seen") else seen, val) if val else None

        def scored(model: keras.Model) -> Any:
            if val is None:
                return None
            # What a function's model has learned is known only once it is built.
            known = Seen() if options.get("score_seen") else learned.seen_by(model, together=True)
            return report_on(model, val, new & learned.new_images(known, val), reading["on_error"])

        if teacher is not None:
            reports, counts = [scored(teacher)], [0]
        best: Any = teacher
        best_round = 0
        for number in range(len(counts), rounds + 1):
            with seeded(seed + number):
                student = _copy(model) if isinstance(model, keras.Model) else model(number)
                noised = _with_noise(student, recipe, options, noise)  # Refuses a bad value in round 0.
                if teacher is None:
                    images, count = train, 0
                    announce(f"Training the first teacher on {len(train):,} labelled images.", options)
                else:
                    if student is teacher:
                        raise ValueError("The function must build a new model for each round.")
                    images = pseudo_labels.with_pseudo_labels(
                        train, pool, teacher, **dataclasses.asdict(selection), **reading
                    )
                    count = len(images._parts()[1] or ())
                    kept = f"{count:,} of the {len(pool):,} unlabelled images"
                    announce(f"Round {number} of {rounds}: the student also learns {kept}.", options)
                place = {"run_dir": run and run.place(f"round_{number}"), "seed": seed + number}
                settings: dict[str, Any] = (noised if count else options) | place | {"report": False}
                chosen = recipe or quick_recipe(student, images, options)
                engine.train(student, images, val, chosen, **settings)
            reports.append(report := scored(student))
            counts.append(count)
            teacher = student
            if report is None or report.accuracy >= getattr(reports[best_round], "accuracy", 0):
                best, best_round = student, number
        accuracies = [None if each is None else each.accuracy for each in reports]
        result = Rounds(best, accuracies, counts, best_round, reports[best_round])
        if run:
            _publish(run, result)
    return result


def _publish(run: Run, result: Rounds) -> None:
    settings = {"weights": weights_hash(result.model.weights), **result.to_dict()}
    if settings == run.settings and run.is_complete:
        return
    files = {ROUNDS: f"{json.dumps(result.to_dict(), indent=2)}\n".encode()}
    with collectives.together():
        if run.exists(of_the_round := f"round_{result.best_round}/{LEARNED}"):
            with run.open(of_the_round) as file:
                files[LEARNED] = file.read()
        files |= report_files(result.report, result.model, "These images also chose the round.", run)
    run.publish(result.model, files, settings)


def _copy(model: keras.Model) -> keras.Model:
    try:
        return with_config(model)
    except ValueError as error:
        raise ValueError(
            f"Each round needs a new model, and {model.name!r} is not as keras_vit builds them, so it cannot "
            "be copied. Pass a function that builds it, such as lambda round: build_model()."
        ) from error


def _with_noise(
    student: keras.Model, recipe: str | Recipe | None, options: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """`options` for a student. The dropout of a model that is not ours stays as it was built."""
    base = recipe_and_options(student, recipe or "quick", options)[0]
    if base.objective != "labels":
        raise ValueError(
            f"The recipe {base.name!r} uses no labels, and a student learns labels; take another."
        )
    noise: dict[str, Any] = {}
    if not base.augmentation.randaugment and describe(student).input.channels in (1, 3):
        noise["randaugment"] = _RANDAUGMENT
    for name in NOISE[1:] if has_own_head(student) else ():
        noise[name] = max(getattr(base, name) or getattr(metadata_of(student).config, name), _LEAST_RATE)
    base.replace(**given)
    return options | noise | given
